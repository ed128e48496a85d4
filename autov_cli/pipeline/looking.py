"""Carry out looks. Each function takes one kind of look from many questions, and batches them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from itertools import islice
from operator import add
from typing import Any

import torch
from PIL.Image import Image

from autov_cli.candidates.relevance import Map
from autov_cli.errors import AutoVError
from autov_cli.pipeline import looks, pools, printing, showing
from autov_cli.pipeline.loaded import LoadedModels
from autov_cli.pipeline.memory import Asked, QuestionMemory
from autov_cli.pipeline.plan import Plan
from autov_cli.pipeline.results import VisualPrompt
from autov_cli.pipeline.survey import look_inputs
from autov_cli.pipeline.wording import with_choices, with_instruction
from autov_cli.ranker.drafts import DRAFT_TOKENS
from autov_cli.ranker.features import Features, HeadInputs, on_host
from autov_cli.ranker.sight import CELLS, LookInputs, Sight
from autov_cli.types import Candidate, Detail, Reply, Tokens
from autov_cli.vlm.backend import Backend, Prompt
from autov_cli.vlm.hardware import CORES

_CROP_SIDE = 640

type Runner = Callable[[LoadedModels, Plan, Asked[Any]], list[Any]]
type Each = Sequence[tuple[QuestionMemory, Candidate, Any]]  # a question, a candidate and the look


def begin(_: LoadedModels, __: Plan, asked: Asked[looks.Begin]) -> list[None]:
    for memory, look in asked:
        memory.begin(look.question, look.label)
    return [None] * len(asked)


def list_pages(_: LoadedModels, __: Plan, asked: Asked[looks.ListPages]) -> list[Any]:
    found = []
    for memory, _look in asked:
        document = memory.shared.document
        document.page(min(memory.pages, default=1))  # refuses a file that has none of them
        every = range(1, len(document) + 1)
        found.append(tuple(page for page in memory.pages or every if page in every))
    return found


def measure(_: LoadedModels, __: Plan, asked: Asked[looks.Measure]) -> list[Any]:
    return [memory.shared.size(look.sheet) for memory, look in asked]


def _for_each_candidate(run: Callable[[LoadedModels, Plan, Each], Sequence[Any]]) -> Runner:
    """Give `run` the candidates of all the questions in one list, and deal its results back."""

    @wraps(run)
    def runner(models: LoadedModels, plan: Plan, asked: Asked[looks.AtCandidates]) -> list[Any]:
        each = [(memory, one, look) for memory, look in asked for one in look.candidates]
        results = iter(run(models, plan, each))
        return [list(islice(results, len(look.candidates))) for _, look in asked]

    return runner


@_for_each_candidate
def draw(_: LoadedModels, plan: Plan, each: Each) -> list[VisualPrompt]:
    return [
        VisualPrompt(
            one.name,
            showing.drawing(memory, plan, one),
            tuple(showing.drawing(memory, plan, part) for part in showing.parts(one)),
            one.box_on_page,
            *one.sheet,
        )
        for memory, one, _ in each
    ]


@_for_each_candidate
def crop(_: LoadedModels, __: Plan, each: Each) -> list[Image]:
    return [showing.window(memory, one, _CROP_SIDE) for memory, one, _ in each]


@_for_each_candidate
def encode(models: LoadedModels, plan: Plan, each: Each) -> list[None]:
    showing.encode(models.ranking_backend(plan), plan.detail, plan, _shown(each))
    return [None] * len(each)


@_for_each_candidate
def read(models: LoadedModels, plan: Plan, each: Each) -> list[None]:
    backend = models.answerer()
    backend.read(
        [first for first, *_ in showing.encode(backend, plan.answer_detail, plan, _shown(each))]
    )
    return [None] * len(each)


@_for_each_candidate
def describe(models: LoadedModels, plan: Plan, each: Each) -> list[Features]:
    for memory, one, look in each:
        if look.drawings:
            memory.drawings[plan.stage(one.sheet), one.name] = look.drawings[
                look.candidates.index(one)
            ]
    return on_host(pools.features(models.locator(plan), plan, _shown(each)))


@_for_each_candidate
def score(models: LoadedModels, plan: Plan, each: Each) -> list[float]:
    assert plan.card
    kinds = [plan.card.kind(one.name) for _, one, _ in each]
    scores = models.head()(
        HeadInputs.of(pools.features(models.locator(plan), plan, _shown(each)), kinds)
    )
    if not all(map(math.isfinite, scores)):
        raise AutoVError("The ranker gave a score that is not finite; try --exact.")
    return scores


@_for_each_candidate
def expect_gain(models: LoadedModels, plan: Plan, each: Each) -> list[float]:
    features = on_host(pools.features(models.locator(plan), plan, _shown(each)))
    return [models.escalation().gain(found.visual) for found in features]


@_for_each_candidate
def survey(models: LoadedModels, plan: Plan, each: Each) -> list[Sight]:
    return models.search_head()(look_inputs(models.locator(plan), plan, _shown(each)))


@_for_each_candidate
def inspect(models: LoadedModels, plan: Plan, each: Each) -> list[LookInputs]:
    inputs = look_inputs(models.locator(plan), plan, _shown(each))
    return LookInputs(*(part.cpu() for part in inputs)).unstack()


@_for_each_candidate
def locate(models: LoadedModels, plan: Plan, each: Each) -> list[Map]:
    inputs = LookInputs.stack([look.inputs[look.candidates.index(one)] for _, one, look in each])
    if plan.card:
        return [sight.chances for sight in models.search_head()(inputs)]
    # The later layers' heads, each with an equal say.
    heads = inputs.attention[:, 0, inputs.attention.shape[2] * 2 // 3 :].float()
    return list((heads / heads.sum(-1, keepdim=True)).mean(1).view(-1, CELLS, CELLS).numpy() ** 2)


@_for_each_candidate
def measure_loss(models: LoadedModels, plan: Plan, each: Each) -> list[float]:
    prompts = _prompts(backend := models.locator(plan), plan.detail, plan, each, plan.brief)
    return backend.losses(prompts, [look.answer for _, _, look in each])


@_for_each_candidate
def draft(models: LoadedModels, plan: Plan, each: Each) -> list[Reply]:
    prompts = _prompts(backend := models.ranking_backend(plan), plan.detail, plan, each, True)
    return _counted(each, backend.generate(prompts, min(DRAFT_TOKENS, plan.max_new_tokens)))


@_for_each_candidate
def respond(models: LoadedModels, plan: Plan, each: Each) -> list[Reply]:
    prompts = _prompts(backend := models.answerer(), plan.answer_detail, plan, each, plan.brief)
    prompts = [_addressed(prompt, m) for prompt, (m, *_) in zip(prompts, each, strict=True)]
    return _counted(each, backend.generate(prompts, plan.max_new_tokens, plan.alphabet))


def talk(models: LoadedModels, plan: Plan, asked: Asked[looks.Talk]) -> list[Reply]:
    prompts = [_addressed(Prompt((), memory.question), memory) for memory, _ in asked]
    return _counted(asked, models.answerer().generate(prompts, plan.max_new_tokens))


@_for_each_candidate
def weigh(models: LoadedModels, plan: Plan, each: Each) -> Sequence[list[float] | Reply | None]:
    backend = models.answerer()
    texts = [with_choices(memory.question, plan.choices, backend.brief) for memory, *_ in each]
    prompts = showing.prompts(backend, plan.answer_detail, plan, _shown(each), texts)
    weights = backend.weigh(prompts, plan.choices)
    if all(weights):
        return weights
    return _counted(each, backend.generate(prompts, plan.max_new_tokens))


def count(_: LoadedModels, __: Plan, asked: Asked[looks.Count]) -> list[looks.Cost]:
    # A lane has only its share of the cores, while the other lanes do as much again.
    share = torch.get_num_threads() / CORES
    return [looks.Cost(sum(memory.tokens.values()), memory.seconds * share) for memory, _ in asked]


def count_tokens(_: LoadedModels, __: Plan, asked: Asked[looks.CountTokens]) -> list[Tokens]:
    return [memory.spent for memory, _ in asked]


def _prompts(
    backend: Backend[Any], detail: Detail, plan: Plan, each: Each, brief: bool
) -> list[Prompt[Any]]:
    texts = [with_instruction(m.question, backend.brief) if brief else m.question for m, *_ in each]
    return showing.prompts(backend, detail, plan, _shown(each), texts)


def _addressed(prompt: Prompt[Any], memory: QuestionMemory) -> Prompt[Any]:
    if not (memory.history or memory.listener):
        return prompt
    return replace(prompt, history=memory.history, listener=memory.listener)


def _counted(asked: Sequence[tuple[Any, ...]], replies: list[Reply]) -> list[Reply]:
    for (memory, *_), reply in zip(asked, replies, strict=True):
        memory.spent = Tokens(*map(add, memory.spent, reply.tokens, strict=True))
    return replies


def _shown(each: Each) -> showing.Shown:
    return [(memory, candidate) for memory, candidate, _ in each]


# The loop serves the earliest kind that is wanted, so this is the order in which policies ask.
RUNNERS: dict[type[looks.Look], Runner] = {
    looks.Begin: begin,
    looks.ListPages: list_pages,
    looks.Measure: measure,
    looks.ReadPrint: printing.read_print,
    looks.FindLabels: printing.find_labels,
    looks.Encode: encode,
    looks.Read: read,
    looks.Survey: survey,
    looks.Inspect: inspect,
    looks.Locate: locate,
    looks.Propose: pools.propose,
    looks.Describe: describe,
    looks.Score: score,
    looks.ExpectGain: expect_gain,
    looks.MeasureLoss: measure_loss,
    looks.Draft: draft,
    looks.Respond: respond,
    looks.Talk: talk,
    looks.Weigh: weigh,
    looks.Draw: draw,
    looks.Crop: crop,
    looks.Count: count,
    looks.CountTokens: count_tokens,
}
