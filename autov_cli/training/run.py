"""From label folders to a ranker's folder."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryFile
from typing import Any

import safetensors.torch
import torch

from autov_cli.data.files import write_together
from autov_cli.errors import InputError
from autov_cli.ranker.card import CARD, HEAD, SEARCH, WEIGHTS, Card, pack_images
from autov_cli.ranker.escalation import TENSOR, Escalation
from autov_cli.ranker.export import to_onnx
from autov_cli.ranker.filters import apply_filters
from autov_cli.ranker.net import RankerNet
from autov_cli.ranker.trust import Trust
from autov_cli.training.dataset import (
    Labels,
    PoolObjective,
    Question,
    gains_from_high,
    split_by_image,
)
from autov_cli.training.loop import Trainer
from autov_cli.training.recipe import SEARCH_RECIPE, Recipe
from autov_cli.training.search_dataset import SearchQuestion
from autov_cli.training.search_run import train_search
from autov_cli.types import ORIGINAL
from autov_cli.zoo.entries import all_entries, shipped_folder
from autov_cli.zoo.rankers import find_ranker

_log = logging.getLogger(__name__)


_SEARCH_PREFIX = "search."  # of its network's names among a ranker's weights


@dataclass(frozen=True)
class _Parts:
    card: Card
    weights: dict[str, torch.Tensor]
    graphs: dict[str, bytes]  # the ONNX files


def train_ranker(
    labels: Labels,
    out: Path,
    recipe: Recipe,
    trainer: Trainer,
    notes: Sequence[str] = (),
    search_recipe: Recipe = SEARCH_RECIPE,
    held_out: Labels | None = None,
) -> Card | None:
    """Returns the card that was written. Of several processes, only the first writes."""
    if held_out and held_out.backbone_revision != labels.backbone_revision:
        raise InputError("The labels of --validate are from another model; use one model's.")
    out.mkdir(parents=True, exist_ok=True)
    TemporaryFile(dir=out).close()  # an unwritable folder fails now, not after the last epoch
    zoo = _from_zoo(labels) if labels.searches else None
    if labels.questions or not labels.searches:
        parts = _train_pools(labels, held_out, recipe, trainer)
    elif zoo:
        parts = zoo
    else:
        raise InputError(
            f"The zoo has no ranker of {labels.backbone} to add a search to; "
            "also give labels of another --detail."
        )
    if labels.searches:
        start = zoo.weights if zoo else {}
        start = {
            n.removeprefix(_SEARCH_PREFIX): start[n] for n in start if n.startswith(_SEARCH_PREFIX)
        }
        split = _split(labels.searches, held_out.searches if held_out else (), search_recipe)
        trust = Trust(**zoo.card.search.get("trust", {})) if zoo else Trust()
        weights, graph, search = train_search(trainer, *split, search_recipe, start, trust)
        if zoo and search["continued"] and "field_trust" in zoo.card.search:
            search["field_trust"] = zoo.card.search["field_trust"]  # labels hold no proposals
        weights = parts.weights | {_SEARCH_PREFIX + name: each for name, each in weights.items()}
        parts = _Parts(replace(parts.card, search=search), weights, parts.graphs | {SEARCH: graph})
    first = trainer.accelerator.is_main_process
    trainer.accelerator.end_training()
    if not first:
        return None
    files = {WEIGHTS: safetensors.torch.save(parts.weights), **parts.graphs}
    images = labels.image_digests | (held_out.image_digests if held_out else set())
    images |= set(zoo.card.training.get("images", "").split() if zoo else ())
    card = replace(
        parts.card,
        training=parts.card.training | {"images": pack_images(images)},
        notes=[*(zoo.card.notes if zoo else ()), *notes],  # its data's terms still bind
        checksums={name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
    )
    files[CARD] = card.to_bytes()
    write_together({out / name: data for name, data in files.items()})
    return card


def _split[Q: (Question, SearchQuestion)](
    questions: Sequence[Q], held_out: Sequence[Q], recipe: Recipe
) -> tuple[list[Q], list[Q]]:
    if not held_out:
        return split_by_image(questions, recipe.validation, recipe.seed)
    images = {each.image for each in held_out}
    if not (train := [each for each in questions if each.image not in images]):
        raise InputError("Every labelled image is also in --validate; label others to train on.")
    return train, list(held_out)


def _from_zoo(labels: Labels) -> _Parts | None:
    """The model's own ranker, which new search labels build on."""
    native = (e for e in all_entries() if e.ranker and e.revision == labels.backbone_revision)
    if not (entry := min(native, key=lambda each: each.folder != shipped_folder(), default=None)):
        return None
    ranker = find_ranker(entry.name)
    weights = safetensors.torch.load((ranker.folder / WEIGHTS).read_bytes())
    return _Parts(ranker.card, weights, {HEAD: (ranker.folder / HEAD).read_bytes()})


def _train_pools(
    labels: Labels, held_out: Labels | None, recipe: Recipe, trainer: Trainer
) -> _Parts:
    given = [
        q for q in (held_out.questions if held_out else ()) if {*q.names} <= {*labels.candidates}
    ]
    unfiltered, validation = _split(labels.questions, given, recipe)
    filtered = apply_filters([each.losses for each in unfiltered])
    _log.info(f"{len(validation):,} questions validate. Of {len(unfiltered):,} others, {filtered}.")
    train = [unfiltered[index] for index in filtered.kept]
    if not train:
        raise InputError("The filters leave no question to train on; label more, or harder ones.")
    objective = PoolObjective(labels.candidates, recipe)
    sample = objective.collate(validation[:8]).inputs
    network: dict[str, Any] = {"width": sample.visual.shape[-1], "kinds": len(labels.candidates)}
    network |= {"hidden": recipe.hidden, "cues": recipe.cues, "gate": recipe.gate}
    torch.manual_seed(recipe.seed)
    net = RankerNet(**network, dropout=recipe.dropout)
    best = trainer.fit(net, objective, recipe, train, validation)
    escalation = _fit_escalation(labels.questions)
    card = Card(
        labels.backbone,
        labels.backbone_revision,
        labels.candidates,
        labels.pools,
        recipe.margin,
        network,
        high_price=recipe.high_price if escalation else None,
    )
    counts = {
        "labelled": len(labels.questions),
        "trained": len(train),
        "validated": len(validation),
    }
    training = {
        "recipe": asdict(recipe),
        "questions": counts | {"dropped_flat": filtered.flat, "dropped_hard": filtered.hard},
        "processes": trainer.accelerator.num_processes,
        "best_epoch": best.number,
        "validation": _comparison(card, validation, [each.tolist() for each in best.outputs]),
    }
    weights = net.state_dict() | ({TENSOR: escalation.weights} if escalation else {})
    return _Parts(replace(card, training=training), weights, {HEAD: to_onnx(net, sample)})


def _fit_escalation(questions: Sequence[Question]) -> Escalation | None:
    if not (gains := gains_from_high(questions)):
        return None
    _log.info(f"{len(gains):,} questions, graded at medium and at high, teach `--detail auto`.")
    examples = (
        (each.features()[each.names.index(ORIGINAL)].visual, fmean(each.confidences or [0]), gain)
        for each, gain in gains
    )
    return Escalation.fit(examples)


def _comparison(
    card: Card, questions: Sequence[Question], scores: Sequence[Sequence[float]]
) -> dict[str, dict[str, dict[str, float]]]:
    """By detail: the mean loss, and grade if known, of the ranker's pick and of each candidate."""
    found: dict[str, dict[str, dict[str, list[float]]]] = {}
    for question, values in zip(questions, scores, strict=True):
        winner = card.winner(dict(zip(question.names, values, strict=True)))
        for strategy, name in (
            ("ranker", winner),
            *zip(question.names, question.names, strict=True),
        ):
            columns = found.setdefault(question.detail, {}).setdefault(strategy, {})
            index = question.names.index(name)
            columns.setdefault("loss", []).append(question.losses[index])
            if question.grades:
                columns.setdefault("grade", []).append(question.grades[index])
    return {
        detail: {
            strategy: {"n": len(columns["loss"])}
            | {k: round(fmean(v), 3) for k, v in columns.items()}
            for strategy, columns in strategies.items()
        }
        for detail, strategies in found.items()
    }
