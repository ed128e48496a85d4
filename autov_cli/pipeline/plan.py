"""Which models, ranker, detail and pool serve a request. Settling this loads no weights."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

from autov_cli.candidates import default_pool, find_maker, parse_pool
from autov_cli.errors import InputError
from autov_cli.lazy import lazy
from autov_cli.ranker.card import CARD
from autov_cli.types import MAX_NEW_TOKENS, ORIGINAL, Detail
from autov_cli.zoo import DEFAULT_MODEL
from autov_cli.zoo.models import Model, find_model
from autov_cli.zoo.rankers import Ranker, find_ranker

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    pool: tuple[str, ...]
    detail: Detail  # at which the candidates are located, and ranked
    answer_detail: Detail
    transferred: bool = False  # another model than the answering one locates and ranks
    brief: bool = False
    max_new_tokens: int = MAX_NEW_TOKENS


@dataclass
class Lineup:
    """The models and the ranker that the user named, looked up on first use."""

    model_name: str | Path = DEFAULT_MODEL
    ranker_name: str | Path | None = None
    device: str = "auto"
    exact: bool = False
    transfer: bool = False
    endpoint: str | None = None

    @lazy
    def model(self) -> Model:
        model = find_model(self.model_name)
        if self._chosen and not model.revision and self._chosen.card.backbone == model.source:
            return self._chosen.backbone()  # not yet pulled: take the commit that it was trained on
        return model

    @lazy
    def _chosen(self) -> Ranker | None:
        if not (name := self.ranker_name):
            return None
        # A ranker that was trained again in its folder is meant, not the zoo's older copy.
        return find_ranker(Path(name) if Path(name, CARD).is_file() else name)

    @lazy
    def ranker(self) -> Ranker:
        entry = None if self.endpoint else self.model.entry
        default = entry.name if entry else DEFAULT_MODEL
        usual = (None, default, entry and entry.transferred_from)
        ranker = self._chosen or find_ranker(default)
        allowed = self.transfer or self.endpoint or self.ranker_name in usual
        if not (allowed or ranker.is_native_to(self.model)):
            raise InputError(
                f"The ranker {ranker.name} was trained on {ranker.card.backbone} "
                f"({ranker.card.backbone_revision[:8]}), not on {self.model.source} "
                f"({self.model.revision[:8] or 'not pulled'}); use that --model, or add "
                "--transfer to rank with one and answer with the other."
            )
        return ranker

    def backbone(self, plan: Plan) -> Model:
        """The model that locates and ranks."""
        return self.ranker.backbone() if plan.transferred else self.model

    def plan_drawing(self, detail: str, pool: str | Iterable[str] | None) -> Plan:
        """For making candidates on the model itself, with no ranker."""
        level = _level(detail)
        return Plan(default_pool(level) if pool is None else parse_pool(pool), level, level)

    def plan(
        self,
        detail: str,
        pool: str | Iterable[str] | None = None,
        candidate: str | None = None,
        brief: bool = False,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> Plan:
        """For ranking, and perhaps answering."""
        if max_new_tokens < 1:
            raise InputError("--max-new-tokens must be 1 or more.")
        if candidate is not None and (pool is not None or len(parse_pool(candidate)) > 1):
            raise InputError("--candidate forces one candidate; for a choice, give --pool alone.")
        given = candidate if pool is None else pool
        names = None if given is None else parse_pool(given)
        ranks = names is None or len(names) > 1
        native = not self.endpoint and self.ranker.is_native_to(self.model)
        transferred = bool(self.endpoint) or (ranks and not native)
        # A model that did not train the ranker must never see less than it would without autov.
        auto = "medium" if native else "high"
        answer_level = _level(auto if detail.lower() == "auto" else detail)
        level: Detail = "medium" if transferred and answer_level == "high" else answer_level
        names = names or self._ranked_pool(level, transferred)
        if ranks:
            self._check_pool(names, transferred)
        return Plan(names, level, answer_level, transferred, brief, max_new_tokens)

    def _ranked_pool(self, level: Detail, transferred: bool) -> tuple[str, ...]:
        card = self.ranker.card
        names = card.pools.get(level, card.candidates)
        if transferred or (level != "low" and level not in card.pools):
            names = [ORIGINAL, *(name for name in parse_pool(names) if find_maker(name).beside)]
        if len(names) == 1:
            _log.warning(
                f"The ranker {self.ranker.name} has no zooms to choose among here, so the plain "
                f"image is used; it needs its own model and --detail {' or '.join(card.pools)}."
            )
        return parse_pool(names)

    def _check_pool(self, names: tuple[str, ...], transferred: bool) -> None:
        replacing = (n for n in names if transferred and n != ORIGINAL and not find_maker(n).beside)
        if name := next(replacing, None):
            raise InputError(
                f"A transferred ranker picks only among candidates that keep the plain image, "
                f"and {name} replaces it; take it out of --pool, or train a native ranker."
            )
        if unseen := [name for name in names if not self.ranker.card.kind(name)]:
            _log.warning(f"The ranker {self.ranker.name} was not trained on {', '.join(unseen)}.")


def _level(detail: str) -> Detail:
    if detail.lower() not in get_args(Detail):
        raise InputError(f"There is no detail {detail!r} here; choose low, medium or high.")
    return cast(Detail, detail.lower())
