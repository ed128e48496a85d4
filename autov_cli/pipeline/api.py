"""The Python interface."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import batched, groupby
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import Any, overload

from PIL.Image import Image

from autov_cli.data.images import load_image
from autov_cli.data.pages import parse_pages
from autov_cli.data.questions import check_question
from autov_cli.data.schema import Model, parse_choices, parse_fields
from autov_cli.data.values import check_locale
from autov_cli.jobs.lanes import in_batches, ordered_map
from autov_cli.pipeline import policy
from autov_cli.pipeline.extract import extract
from autov_cli.pipeline.loaded import LoadedModels
from autov_cli.pipeline.looks import Steps
from autov_cli.pipeline.loop import ImageRequests, Pipeline, Request
from autov_cli.pipeline.plan import ModelSetup, Plan, Pool
from autov_cli.pipeline.results import Answer, Extraction, Ranking, VisualPrompt
from autov_cli.types import CONCURRENCY, MAX_NEW_TOKENS
from autov_cli.zoo import DEFAULT_MODEL

type One = str | Path | Image
type Many = Iterable[One | tuple[One, str]]
type Fields = Iterable[str] | Mapping[str, Any] | Model
type Pages = str | Iterable[int] | None

_QUESTIONS_AT_ONCE = 64  # about one image; bounds the look-ahead into an endless iterable


class AutoV:
    """Load once, then call `ask`, `extract`, `rank` or `candidates`.

    Each takes a path or a PIL image and a question, and returns one result. Given an iterable of
    images, or of (image, question) pairs, it returns a lazy iterator of results in that order;
    adjacent questions about one image share its tokens. Options are named as on the command line.
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        *,
        ranker: str | Path | None = None,
        device: str = "auto",
        exact: bool = False,
        transfer: bool = False,
        endpoint: str | None = None,
        concurrency: int = CONCURRENCY,
        max_side: int | None = None,
        reasoning_effort: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._setup = ModelSetup(
            model,
            ranker,
            device,
            exact,
            transfer,
            endpoint,
            concurrency=concurrency,
            max_side=max_side,
            reasoning_effort=reasoning_effort,
            batch_size=batch_size,
        )
        self._pipeline = Pipeline(LoadedModels(self._setup))
        if not endpoint:
            self._setup.model  # noqa: B018 - a wrong name fails here, not at the first question

    @overload
    def candidates(self, image: One, question: str, **options: Any) -> list[VisualPrompt]: ...
    @overload
    def candidates(
        self, image: Many, question: str | None = None, **options: Any
    ) -> Iterator[list[VisualPrompt]]: ...
    def candidates(  # type: ignore[misc]
        self,
        image: One | Many,
        question: str | None = None,
        *,
        detail: str = "auto",
        pool: Pool = None,
        pages: Pages = None,
    ) -> list[VisualPrompt] | Iterator[list[VisualPrompt]]:
        """The visual prompts, each with `name`, `image`, `images` and `box`."""
        return self._run(_drawn, image, question, self._setup.plan_drawing(detail, pool), pages)

    @overload
    def rank(self, image: One, question: str, **options: Any) -> Ranking: ...
    @overload
    def rank(
        self, image: Many, question: str | None = None, **options: Any
    ) -> Iterator[Ranking]: ...
    def rank(  # type: ignore[misc]
        self,
        image: One | Many,
        question: str | None = None,
        *,
        detail: str = "auto",
        pool: Pool = None,
        candidate: str | None = None,
        pages: Pages = None,
    ) -> Ranking | Iterator[Ranking]:
        """The candidates' scores, and the winner's images."""
        plan = self._setup.plan_ranking(detail, pool, candidate)
        return self._run(policy.rank, image, question, plan, pages)

    @overload
    def ask(self, image: One, question: str, **options: Any) -> Answer: ...
    @overload
    def ask(self, image: Many, question: str | None = None, **options: Any) -> Iterator[Answer]: ...
    def ask(  # type: ignore[misc]
        self,
        image: One | Many,
        question: str | None = None,
        *,
        detail: str = "auto",
        pool: Pool = None,
        candidate: str | None = None,
        brief: bool = False,
        max_new_tokens: int = MAX_NEW_TOKENS,
        choices: str | Iterable[str] | None = None,
        pages: Pages = None,
    ) -> Answer | Iterator[Answer]:
        """The answer from the best candidate."""
        allowed = () if choices is None else parse_choices(choices)
        plan = self._setup.plan_answering(detail, pool, candidate, brief, max_new_tokens, allowed)
        return self._run(policy.ask, image, question, plan, pages)

    @overload
    def extract(self, image: One, fields: Fields, **options: Any) -> Extraction: ...
    @overload
    def extract(
        self, image: Iterable[One], fields: Fields, **options: Any
    ) -> Iterator[Extraction]: ...
    def extract(  # type: ignore[misc]
        self,
        image: One | Iterable[One],
        fields: Fields,
        *,
        locale: str | None = None,
        pages: Pages = None,
    ) -> Extraction | Iterator[Extraction]:
        """Typed `values` by name, and in `fields` how each was read."""
        wanted, locale = parse_fields(fields), locale and check_locale(locale)
        plan, question = self._setup.plan_extracting(), wanted[0].question
        return self._run(
            lambda plan, _: extract(plan, wanted, locale), image, question, plan, pages
        )

    def _run[R](
        self,
        steps: Callable[[Plan, str], Steps[R]],
        image: One | Many,
        question: str | None,
        plan: Plan,
        pages: Pages,
    ) -> R | Iterator[R]:
        pipeline = self._pipeline
        numbers = (
            ()
            if pages is None
            else parse_pages(pages if isinstance(pages, str) else ",".join(map(str, pages)))
        )

        def request(question: str) -> Request[R]:
            question = check_question(question)
            return Request(question, steps(plan, question), numbers)

        def in_order(batch: list[ImageRequests[R]]) -> list[R | Exception]:
            results = {each.request: each.result for each in pipeline.run(batch)}
            return [results[request] for image in batch for request in image.requests]

        single = isinstance(image, str | PathLike | Image)
        given = [image] if isinstance(image, str | PathLike | Image) else image
        pairs = (
            each if isinstance(each, tuple | list) else (each, question or "") for each in given
        )
        images = (ImageRequests(each, [*map(request, asked)]) for each, asked in _by_image(pairs))
        pipeline.models.load(
            plan, ranks=bool(plan.card), answers=steps not in (_drawn, policy.rank)
        )
        hardware = pipeline.models.hardware
        batches = in_batches(images, lambda: pipeline.batch_size)
        done = ordered_map(in_order, batches, hardware.lanes, hardware.start_lane)
        results: Iterator[R] = (_or_raise(each) for batch in done for each in batch)
        return next(results) if single else results


def _drawn(plan: Plan, question: str) -> Steps[list[VisualPrompt]]:
    return (yield from policy.draw(plan, question))[0]


def _or_raise[R](result: R | Exception) -> R:
    if isinstance(result, Exception):
        raise result
    return result


def _by_image(pairs: Iterable[tuple[One, str]]) -> Iterator[tuple[One, tuple[str, ...]]]:
    # A PIL image is decoded here, on the caller's thread, who may then close it or seek in it.
    held = ((load_image(i) if isinstance(i, Image) else i, question) for i, question in pairs)
    for image, group in groupby(held, itemgetter(0)):
        for questions in batched(map(itemgetter(1), group), _QUESTIONS_AT_ONCE, strict=False):
            yield image, questions
