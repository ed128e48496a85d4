"""One question's way through the loaded models: candidates, ranking, answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from PIL.Image import Image

from autov_cli.candidates import find_maker
from autov_cli.candidates.subject import Candidate
from autov_cli.errors import AutoVError
from autov_cli.lazy import lazy
from autov_cli.pipeline.plan import Lineup, Plan
from autov_cli.pipeline.results import Answer, Ranking
from autov_cli.pipeline.scene import Scene
from autov_cli.pipeline.wording import is_about_whole_picture, with_instruction
from autov_cli.ranker.card import HEAD
from autov_cli.ranker.features import Batch
from autov_cli.ranker.runtime import Head
from autov_cli.types import ORIGINAL, Reply
from autov_cli.vlm import load_adapter
from autov_cli.vlm.adapter import Adapter, View
from autov_cli.vlm.endpoint import Endpoint
from autov_cli.vlm.hardware import Hardware
from autov_cli.zoo.models import Model


class Engine:
    """Holds what is loaded. Each part loads when a question first needs it."""

    def __init__(self, lineup: Lineup) -> None:
        self.lineup = lineup
        self.hardware = Hardware.choose(lineup.device)

    @lazy
    def model(self) -> Adapter:
        return self._open(self.lineup.model)

    @lazy
    def backbone(self) -> Adapter:
        """A transferred ranker's own model."""
        return self._open(self.lineup.ranker.backbone())

    @lazy
    def head(self) -> Head:
        return Head(self.lineup.ranker.folder / HEAD, self.hardware.device)

    @lazy
    def endpoint(self) -> Endpoint:
        return Endpoint(str(self.lineup.endpoint), str(self.lineup.model_name))

    def prepare(self, plan: Plan, ranks: bool, answers: bool) -> None:
        """Load what `plan` needs, so that a broken model fails the job and not each row."""
        with self.hardware.loading():
            if answers and not self.lineup.endpoint:
                if not self.lineup.exact:  # transformers would answer, with weights of its own
                    self.model.decoder.load_ahead(self.model.decoder.depth)
                self.model.load_tower()
            locator = self.backbone if plan.transferred else self.model
            if any(find_maker(name).attends for name in plan.pool):
                locator.decoder.load_ahead(locator.attention_layers.stop)
                locator.load_tower()
        if ranks and len(plan.pool) > 1:
            self.head  # noqa: B018 - it redirects stdout while it loads, so no lane may be running

    def _open(self, model: Model) -> Adapter:
        return load_adapter(model.fetch(), self.hardware, self.lineup.exact, model.tower_ranges)


@dataclass
class _Choice:
    winner: Candidate
    scores: dict[str, float] = field(default_factory=dict)


class Sitting:
    """The questions about one image."""

    def __init__(self, engine: Engine, image: Image, plan: Plan) -> None:
        self._engine, self.plan, self.image = engine, plan, image

    @lazy
    def scene(self) -> Scene:
        """Where the candidates are located and ranked."""
        adapter = self._engine.backbone if self.plan.transferred else self._engine.model
        return Scene(adapter, self.image, self.plan.detail)

    @lazy
    def _answering(self) -> Scene:
        if not self.plan.transferred:
            return self.scene
        return Scene(self._engine.model, self.image, self.plan.answer_detail)

    @torch.inference_mode()
    def candidates(self, question: str) -> list[Candidate]:
        candidates = self.scene.candidates(question, self.plan.pool)
        for each in candidates:
            each.image  # noqa: B018 - drawn here, on the lane, not when the caller looks
        return candidates

    @torch.inference_mode()
    def rank(self, question: str) -> Ranking:
        choice = self._choose(question, needs_scores=True)
        return Ranking(choice.winner.name, choice.scores, choice.winner.images)

    @torch.inference_mode()
    def ask(self, question: str) -> Answer:
        choice = self._choose(question, needs_scores=False)
        views = self.views_to_answer(choice.winner)
        reply = self.reply(choice.winner, views, question)
        return Answer(
            best=choice.winner.name,
            scores=choice.scores,
            images=choice.winner.images,
            answer=reply.text,
            truncated=reply.truncated,
            confidence=reply.confidence,
            detail=self.plan.answer_detail,
            image_tokens=sum(len(view.tokens) for view in choice.winner.subject.encoded.values()),
            usage=reply.usage,
        )

    def views_to_answer(self, candidate: Candidate) -> tuple[View, ...]:
        """The answering model's tokens for a candidate: those that were ranked, if it ranked."""
        return () if self._engine.lineup.endpoint else self._answering.encode([candidate])[0]

    def reply(self, candidate: Candidate, views: Sequence[View], question: str) -> Reply:
        adapter, limit = self._answering.adapter if views else None, self.plan.max_new_tokens
        text = (
            with_instruction(question, (adapter or Adapter).brief) if self.plan.brief else question
        )
        if not adapter:
            return self._engine.endpoint.generate(candidate.images, text, limit)
        return adapter.generate([adapter.prompt(views, text)], limit)[0]

    def _choose(self, question: str, needs_scores: bool) -> _Choice:
        candidates = self.scene.candidates(question, self.plan.pool)
        if len(candidates) == 1:
            return _Choice(candidates[0])
        original = next((each for each in candidates if each.name == ORIGINAL), None)
        settled = original if original and is_about_whole_picture(question) else None
        if settled and not needs_scores:
            return _Choice(settled)
        shown, card = self.scene.encode(candidates), self._engine.lineup.ranker.card
        kinds = [card.kind(each.name) for each in candidates]
        values = self._engine.head(Batch.of(self.scene.features(candidates, shown), kinds))
        if not all(map(math.isfinite, values)):
            raise AutoVError("The ranker gave a score that is not finite; try --exact.")
        scores = dict(zip(self.plan.pool, values, strict=True))
        winner = settled or candidates[self.plan.pool.index(card.winner(scores))]
        return _Choice(winner, scores)
