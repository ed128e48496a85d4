"""From candidates to what a model is shown: their pixels, their tokens and their prompts."""

from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from typing import Any

from PIL.Image import Image

from autov_cli.candidates import find_maker, shown_names
from autov_cli.candidates.draw import levelled, shrink
from autov_cli.pipeline.memory import DocumentMemory, Encoded, QuestionMemory, Shot
from autov_cli.pipeline.plan import Plan
from autov_cli.types import FOUND, ORIGINAL, WHOLE, Candidate, Detail
from autov_cli.vlm.backend import Backend, Picture, Prompt, RankingBackend

_SMALL_SIDE = 1024  # what becomes one tile is drawn at this size, and not on 12 megapixels
_WINDOW_SIDE = 1536  # of a search's window; a PDF is rendered afresh at this size

type Shown = Sequence[tuple[QuestionMemory, Candidate]]


def parts(candidate: Candidate) -> list[Candidate]:
    """The candidates whose drawings a model is shown for this one, in order."""
    if candidate.name == FOUND:
        return [Candidate(ORIGINAL, sheet=candidate.sheet), candidate]
    return [Candidate(name, sheet=candidate.sheet) for name in shown_names(candidate.name)]


def drawing(memory: QuestionMemory, plan: Plan, candidate: Candidate) -> Image:
    """A candidate's marked-up copy or crop, from the page's full pixels."""
    sheet, name = candidate.sheet, candidate.name
    if name == ORIGINAL:
        return memory.shared.image(sheet)
    if name == FOUND:
        return window(memory, candidate, _WINDOW_SIDE)
    if (key := (plan.stage(sheet), name)) not in memory.drawings:
        subject = memory.subjects[plan.stage(sheet)]
        memory.drawings[key] = find_maker(name).draw(subject.image, subject)
    return memory.drawings[key]


def encode(
    backend: Backend[Any], detail: Detail, plan: Plan, shown: Shown
) -> list[tuple[Any, ...]]:
    """Each candidate's views, its own last. Those that are new go through the tower together."""
    rows = [
        [
            (memory, (backend, "low" if one.name == FOUND else detail, one))
            for one in parts(candidate)
        ]
        for memory, candidate in shown
    ]
    found: dict[tuple[int, Shot], Encoded] = {}
    by_file: dict[DocumentMemory, dict[tuple[int, Shot], QuestionMemory]] = defaultdict(dict)
    for memory, shot in (each for row in rows for each in row):
        key = id(store := _store(memory, shot)), shot
        if shot in store:
            found[key] = store[shot]
        else:
            by_file[memory.shared].setdefault(key, memory)
    # One thread for each file, whose memory is not made for several.
    drawn = backend.spread(
        lambda shots: {key: _picture(memory, plan, key[1]) for key, memory in shots.items()},
        by_file.values(),
    )
    new = {key: picture for pictures in drawn for key, picture in pictures.items()}
    for key, view in zip(new, backend.encode([*new.values()]) if new else [], strict=True):
        found[key] = Encoded(view, backend.count_tokens(view))

    def use(memory: QuestionMemory, shot: Shot) -> Any:
        store = _store(memory, shot)
        store[shot] = encoded = found[id(store), shot]
        memory.tokens[shot] = encoded.tokens
        return encoded.view

    return [tuple(use(*each) for each in row) for row in rows]


def prompts(
    backend: Backend[Any], detail: Detail, plan: Plan, shown: Shown, texts: Sequence[str]
) -> list[Prompt[Any]]:
    """The same object for the same prompt, so that a backend can reuse its work on it."""
    rows = zip(shown, encode(backend, detail, plan, shown), texts, strict=True)
    return [
        memory.prompts.setdefault(((backend, detail, candidate), text), Prompt(views, text))
        for (memory, candidate), views, text in rows
    ]


def _store(memory: QuestionMemory, shot: Shot) -> MutableMapping[Shot, Encoded]:
    """A page and a window on it are the same for every question; a maker's drawing is not."""
    return memory.shared.views if shot[2].name in (ORIGINAL, FOUND) else memory.views


def _picture(memory: QuestionMemory, plan: Plan, shot: Shot) -> Picture:
    backend, detail, candidate = shot
    tiles, stage = isinstance(backend, RankingBackend), plan.stage(candidate.sheet)
    if candidate.name == FOUND:
        return window(memory, candidate, _SMALL_SIDE if tiles else _WINDOW_SIDE), detail
    maker = find_maker(candidate.name)
    is_drawn = candidate.name == ORIGINAL or (stage, candidate.name) in memory.drawings
    if maker.beside or detail != "low" or is_drawn or not tiles:
        return drawing(memory, plan, candidate), "low" if maker.beside else detail
    subject = memory.subjects[stage]
    if "small" not in subject.memo:
        subject.memo["small"] = shrink(subject.image, _SMALL_SIDE)
    return maker.draw(subject.memo["small"], subject), detail


def window(memory: QuestionMemory, candidate: Candidate, long_side: int) -> Image:
    page = memory.shared.document.page(candidate.sheet.page)
    image = page.render(candidate.box_on_page or WHOLE, candidate.sheet.turn, long_side)
    return levelled(image, candidate.tilt) if candidate.tilt else image
