"""Which models, ranker, detail and pool serve a request. Settling this loads no weights."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

from autov_cli.candidates import ZOOMS, default_pool, find_maker, parse_pool
from autov_cli.errors import InputError
from autov_cli.ranker.card import CARD, Card
from autov_cli.types import CONCURRENCY, MAX_NEW_TOKENS, NEXT, ORIGINAL, TIGHT, Detail, Sheet
from autov_cli.vlm.families import FAMILIES
from autov_cli.zoo import DEFAULT_MODEL
from autov_cli.zoo.models import Model, find_model
from autov_cli.zoo.rankers import Ranker, find_ranker

if TYPE_CHECKING:
    from autov_cli.vlm.endpoint import Endpoint

type Pool = str | Iterable[str] | None
type Stage = tuple[Sheet, Detail, bool]  # what a pool is located on, and whether by another model

_FIELD_TOKENS = 96
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    pool: tuple[str, ...]
    detail: Detail  # at which the candidates are located, and ranked
    answer_detail: Detail
    transferred: bool = False  # another model than the answering one locates and ranks
    brief: bool = False
    max_new_tokens: int = MAX_NEW_TOKENS
    choices: tuple[str, ...] = ()  # the only replies that are allowed
    alphabet: str = ""  # a pattern for each token of a reply
    compares_drafts: bool = False  # each candidate drafts an answer before the winner is chosen
    has_history: bool = False  # messages precede the question, and a draft has not read them
    closer: Plan | None = None  # for the questions that are worth more tiles
    finder: Plan | None = None  # the search that picks the page and the turn for a pool
    whole: Plan | None = None  # for a search's questions that point nowhere
    card: Card | None = field(default=None, compare=False)  # the ranker's, if it takes part

    @property
    def is_search(self) -> bool:
        """A search finds its candidates as it goes. Without a `card`, attention alone leads it."""
        return not self.pool

    @property
    def turns_pages(self) -> bool:
        """The plain image of a single page stays as it is, so it needs no finder."""
        return bool(self.finder) and self.pool != (ORIGINAL,)

    def stage(self, sheet: Sheet) -> Stage:
        return sheet, self.detail, self.transferred

    def after_history(self) -> Plan:
        closer, whole = (each and each.after_history() for each in (self.closer, self.whole))
        return replace(self, has_history=True, closer=closer, whole=whole)


@dataclass
class ModelSetup:
    """The models and the ranker that the user named, looked up on first use."""

    model_name: str | Path = DEFAULT_MODEL
    ranker_name: str | Path | None = None
    device: str = "auto"
    exact: bool = False
    transfer: bool = False
    endpoint: str | None = None
    concurrency: int = CONCURRENCY  # requests to the endpoint at once
    max_side: int | None = None
    reasoning_effort: str | None = None
    batch_size: int | None = None  # default: what the device holds

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError("--batch-size must be 1 or more.")
        if self.concurrency < 1:
            raise InputError("--concurrency must be 1 or more.")

    def open_endpoint(self) -> Endpoint:
        from autov_cli.vlm.endpoint import Endpoint

        return Endpoint(
            str(self.endpoint),
            str(self.model_name),
            max_side=self.max_side,
            reasoning_effort=self.reasoning_effort,
        )

    @cached_property
    def model(self) -> Model:
        model = find_model(self.model_name)
        if self._chosen and not model.revision and self._chosen.card.backbone == model.source:
            return self._chosen.backbone()  # not yet pulled: take the commit that it was trained on
        return model

    @cached_property
    def _chosen(self) -> Ranker | None:
        if not (name := self.ranker_name):
            return None
        # A ranker that was trained again in its folder is meant, not the zoo's older copy.
        return find_ranker(Path(name) if Path(name, CARD).is_file() else name)

    @cached_property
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

    def plan_labelling(self, detail: str, pool: Pool) -> Plan:
        """On the model itself. Only a ranker that the user named leads a search."""
        if detail.lower() != "auto":
            level = _level(detail)
            return Plan(default_pool(level) if pool is None else parse_pool(pool), level, level)
        if pool is not None:
            raise InputError("A search has no pool; give --pool with another --detail.")
        return (self.ranker_name and self._is_native and self._search) or Plan((), "low", "low")

    def plan_drawing(self, detail: str, pool: Pool) -> Plan:
        """The model's own ranker scores the pool, if it knows every candidate in it."""
        if detail.lower() == "auto" and pool is None and self._search:
            return self._search
        plan = self.plan_labelling("low" if detail.lower() == "auto" else detail, pool)
        if not self._is_native:
            return plan
        card = self.ranker.card
        scores = len(plan.pool) > 1 and all(map(card.kind, plan.pool))
        return replace(plan, finder=self._search, card=card if scores else None)

    def plan_ranking(self, detail: str, pool: Pool = None, candidate: str | None = None) -> Plan:
        if detail.lower() != "auto":
            return self._plan(detail, pool, candidate, zooms_only=False)
        if pool is None and candidate is None and self._search:
            return self._search
        return self.plan_ranking("low", pool, candidate)

    def plan_answering(
        self,
        detail: str,
        pool: Pool = None,
        candidate: str | None = None,
        brief: bool = False,
        max_new_tokens: int = MAX_NEW_TOKENS,
        choices: tuple[str, ...] = (),
    ) -> Plan:
        if max_new_tokens < 1:
            raise InputError("--max-new-tokens must be 1 or more.")

        def at(level: str, pool: Pool) -> Plan:
            plan = self._plan(level, pool, candidate, zooms_only=True)
            # Beside tiles the ranker alone picks as well, and sooner.
            compares = not plan.transferred and plan.detail == "low"
            return replace(
                plan,
                brief=brief,
                max_new_tokens=max_new_tokens,
                choices=choices,
                compares_drafts=compares,
            )

        if detail.lower() != "auto":
            return at(detail, pool)
        if pool is None and candidate is None and self._search:
            whole = self.plan_answering(detail, None, ORIGINAL, brief, max_new_tokens)
            # Another model reads the page as it would by itself, and the window beside it.
            level: Detail = "high" if self._search.transferred else "low"
            return replace(
                self._search,
                answer_detail=level,
                brief=brief,
                max_new_tokens=max_new_tokens,
                choices=choices,
                whole=whole,
            )
        card = self.ranker.card if self._is_native else None
        zoom = card and next((n for n in parse_pool(card.candidates) if n in ZOOMS), None)
        if not (card and zoom):  # fewer tiles are safe only beside a zoom, from its own ranker
            return at("high", pool)
        if pool is not None:
            pool = parse_pool(pool)  # an iterator would serve only once
        elif candidate is None:
            # A second zoom costs a tile on every question, and gains less than a closer look.
            pool = (ORIGINAL, TIGHT if card.kind(TIGHT) else zoom)
        closer = None if card.high_price is None else at("high", pool)
        return replace(at("medium", pool), closer=closer, card=card)

    def plan_extracting(self) -> Plan:
        return self.plan_answering("auto", brief=True, max_new_tokens=_FIELD_TOKENS)

    @cached_property
    def _search(self) -> Plan | None:
        card = self.ranker.card
        return Plan((), "low", "low", not self._is_native, card=card) if card.search else None

    @property
    def _is_native(self) -> bool:
        return not self.endpoint and self.ranker.is_native_to(self.model)

    @property
    def _can_locate(self) -> bool:
        config = json.loads((self.model.fetch() / "config.json").read_bytes())
        return config.get("model_type") in FAMILIES

    def _plan(self, detail: str, pool: Pool, candidate: str | None, zooms_only: bool) -> Plan:
        if candidate is not None and (pool is not None or len(parse_pool(candidate)) > 1):
            raise InputError("--candidate forces one candidate; for a choice, give --pool alone.")
        given = candidate if pool is None else pool
        names = None if given is None else parse_pool(given)
        ranks = names is None or len(names) > 1
        transferred = not self._is_native and bool(
            ranks or self.endpoint or (names != (ORIGINAL,) and not self._can_locate)
        )
        answer_level = _level(detail)
        level: Detail = "medium" if transferred and answer_level == "high" else answer_level
        names = names or self._ranked_pool(level, transferred, zooms_only)
        if len(names) > 1:
            self._check_pool(names, transferred)
        card = self.ranker.card if len(names) > 1 else None
        return Plan(names, level, answer_level, transferred, finder=self._search, card=card)

    def _ranked_pool(self, level: Detail, transferred: bool, zooms_only: bool) -> tuple[str, ...]:
        card = self.ranker.card
        names = parse_pool(card.pools.get(level, card.candidates))
        unlabelled = level != "low" and level not in card.pools
        zooms = [n for n in names if find_maker(n).beside and not (unlabelled and n == NEXT)]
        # Beside zooms, marks would double the time to an answer, and seldom win.
        if transferred or unlabelled or (zooms_only and zooms):
            names = (ORIGINAL, *zooms)
        if len(names) == 1:
            needs = "its own model and " * transferred + f"--detail {' or '.join(card.pools)}"
            self._warn(f"has no zooms to pick here, so the plain image is used; it needs {needs}")
        return names

    def _check_pool(self, names: tuple[str, ...], transferred: bool) -> None:
        replacing = (n for n in names if transferred and n != ORIGINAL and not find_maker(n).beside)
        if name := next(replacing, None):
            raise InputError(
                f"A transferred ranker picks only among candidates that keep the plain image, "
                f"and {name} replaces it; take it out of --pool, or train a native ranker."
            )
        if unseen := [name for name in names if not self.ranker.card.kind(name)]:
            self._warn(f"was not trained on {', '.join(unseen)}")

    def _warn(self, fault: str) -> None:
        if fault not in self._warned:
            self._warned.add(fault)
            _log.warning(f"The ranker {self.ranker.name} {fault}.")

    @cached_property
    def _warned(self) -> set[str]:
        return set()


def _level(detail: str) -> Detail:
    if detail.lower() not in get_args(Detail):
        raise InputError(f"There is no detail {detail!r} here; choose low, medium or high.")
    return cast(Detail, detail.lower())
