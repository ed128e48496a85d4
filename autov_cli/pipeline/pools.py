"""Carry out the looks at a pool: place its candidates by attention, and read their features."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from autov_cli.candidates import find_maker
from autov_cli.candidates.makers import closer_relevance
from autov_cli.candidates.relevance import Attention, Relevance
from autov_cli.candidates.subject import Subject
from autov_cli.pipeline import showing
from autov_cli.pipeline.loaded import LoadedModels
from autov_cli.pipeline.looks import Propose
from autov_cli.pipeline.memory import Asked, QuestionMemory
from autov_cli.pipeline.plan import Plan
from autov_cli.pipeline.wording import without_instruction
from autov_cli.ranker.features import CUES, Features
from autov_cli.types import ORIGINAL, WIDE, Candidate, Sheet
from autov_cli.vlm.backend import Prompt, RankingBackend, View

_GENERIC = "Write a general description of the image."

type OnSheets = Sequence[tuple[QuestionMemory, Sheet]]


def propose(models: LoadedModels, plan: Plan, asked: Asked[Propose]) -> list[tuple[Candidate, ...]]:
    """A pool whose makers need no attention runs no model."""
    new = [(m, look.sheet) for m, look in asked if plan.stage(look.sheet) not in m.subjects]
    if new and any(find_maker(name).attends for name in plan.pool):
        _locate(models.locator(plan), plan, new)
    for memory, sheet in new:
        image, found = memory.shared.image(sheet), memory.attention.get(plan.stage(sheet))
        relevance = found.relevance(image.size) if found else Relevance.flat(image.size)
        question, device = without_instruction(memory.question), str(models.hardware.device)
        memory.subjects[plan.stage(sheet)] = Subject(image, question, relevance, device)
    again = [
        (memory, look.sheet)
        for memory, look in asked
        if plan.detail == "low"
        and not memory.subjects[plan.stage(look.sheet)].closer
        and any(find_maker(name).looks_again for name in look.names)
    ]
    if again:
        _locate_again(models.locator(plan), plan, again)
    return [
        tuple(Candidate(name, find_maker(name).window(subject), look.sheet) for name in look.names)
        for memory, look in asked
        for subject in [memory.subjects[plan.stage(look.sheet)]]
    ]


def _locate(backend: RankingBackend, plan: Plan, asked: OnSheets) -> None:
    prompts = _locating_prompts(backend, plan, asked, ORIGINAL)
    stages = [(memory.shared, plan.stage(sheet)) for memory, sheet in asked]
    generic = {key: key[0].generic.get(key[1]) for key in stages}
    unread = {
        key: Prompt(prompt.views, f"{_GENERIC}\n{backend.brief}")
        for key, prompt in zip(stages, prompts, strict=True)
        if generic[key] is None
    }
    # A pass of its own, so that its rounding does not depend on which question came first.
    idle = backend.attend([*unread.values()]) if unread else []
    for (shared, stage), (found,) in zip(unread, idle, strict=True):
        generic[shared, stage] = shared.generic[stage] = found
    rows = zip(asked, stages, prompts, backend.attend(prompts), strict=True)
    for (memory, _), key, prompt, (found,) in rows:
        unasked = generic[key]
        assert unasked is not None
        memory.attention[key[1]] = Attention(found, unasked, prompt.views[0].extent)


def _locate_again(backend: RankingBackend, plan: Plan, asked: OnSheets) -> None:
    prompts = _locating_prompts(backend, plan, asked, WIDE)
    for (memory, sheet), prompt, found in zip(asked, prompts, backend.attend(prompts), strict=True):
        subject, first = memory.subjects[plan.stage(sheet)], memory.attention[plan.stage(sheet)]
        closer = closer_relevance(subject, first, found[0], found[1], prompt.views[1].extent)
        memory.subjects[plan.stage(sheet)] = replace(subject, closer=closer)


def _locating_prompts(
    backend: RankingBackend, plan: Plan, asked: OnSheets, name: str
) -> list[Prompt[View]]:
    # Asked for a short answer, the model looks at the answer; otherwise at its first word.
    texts = [f"{without_instruction(memory.question)}\n{backend.brief}" for memory, _ in asked]
    shown = [(memory, Candidate(name, sheet=sheet)) for memory, sheet in asked]
    return showing.prompts(backend, plan.detail, plan, shown, texts)


def features(backend: RankingBackend, plan: Plan, shown: showing.Shown) -> list[Features]:
    new = [(m, one) for m, one in shown if (backend, plan.detail, one) not in m.features]
    encoded = showing.encode(backend, plan.detail, plan, new)
    questions = (without_instruction(memory.question) for memory, _ in new)
    states = backend.features([*map(Prompt, encoded, questions, strict=True)]) if new else []
    for (memory, one), views, (visual, text) in zip(new, encoded, states, strict=True):
        # In bf16, as they are stored: the head then scores live and stored features alike.
        found = Features(visual.bfloat16(), text.bfloat16(), _cues(memory, plan, one, views[0]))
        memory.features[backend, plan.detail, one] = found
    return [memory.features[backend, plan.detail, one] for memory, one in shown]


def _cues(memory: QuestionMemory, plan: Plan, candidate: Candidate, main: View) -> torch.Tensor:
    """Facts that one tile's tokens cannot show, each scaled to about -1..1."""
    pixels, stage = math.prod(memory.shared.size(candidate.sheet)), plan.stage(candidate.sheet)
    cues = {
        "tiled": float(plan.detail != "low" and len(main.tokens) > len(main.overview)),
        "resolution": max(-1, min(2, math.log2(pixels) / 2 - 9.5)),
    }
    if attention := memory.attention.get(stage):
        relevance, box = memory.subjects[stage].relevance, candidate.box
        cues["divergence"] = 4 * (attention.divergence - 0.6)
        cues["image_attention"] = 4 * float(attention.asked.sum()) - 1
        cues["window_share"] = 4 * (relevance.share(box) - 0.6) if box else 0
    return torch.tensor([cues.get(name, 0.0) for name in CUES], dtype=torch.bfloat16)
