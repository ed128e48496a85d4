"""Labels for training: the gold answer's loss under each candidate, and the ranker's features."""

from collections import Counter

import torch

from autov_cli import metrics
from autov_cli.data.images import load_image
from autov_cli.errors import InputError
from autov_cli.pipeline.sitting import Sitting
from autov_cli.ranker import features
from autov_cli.ranker.drafts import DRAFT_TOKENS
from autov_cli.types import Example, Outcome


@torch.inference_mode()
def label_step(sitting: Sitting, example: Example, grade: bool) -> Outcome:
    """With `grade`, each candidate also answers, and its reply is scored."""
    gold, scene, pool = example.gold, sitting.scene, sitting.plan.pool
    adapter = scene.adapter
    if not gold or not gold.answers:
        raise InputError("The row has no answer to label with; add an `answers` field.")
    candidates = scene.candidates(example.prompt, pool)
    shown = scene.encode(candidates)
    stored = features.to_bytes(dict(zip(pool, scene.features(candidates, shown), strict=True)))
    # The features are complete before the gold answer is read.
    text = sitting.worded(example.prompt, sitting.plan.brief)
    prompts = [adapter.prompt(views, text) for views in shown]
    columns = {"losses": adapter.losses(prompts, Counter(gold.answers).most_common(1)[0][0])}
    if grade:
        replies = adapter.generate(prompts, DRAFT_TOKENS)
        columns["grades"] = [metrics.score(each.text, gold, example.choices) for each in replies]
        columns["confidences"] = [each.confidence or 0.0 for each in replies]
        columns["reply_tokens"] = [each.length for each in replies]
    fields = {
        column: {name: round(value, 5) for name, value in zip(pool, values, strict=True)}
        for column, values in columns.items()
    }
    return Outcome(fields, {features.FILE: stored})


@torch.inference_mode()
def published_step(sitting: Sitting, example: Example) -> Outcome:
    """The paper's labels bring their own heatmaps and losses, and lack only the features."""
    assert example.gold
    names, paths, losses = zip(*example.gold.published, strict=True)
    scene = sitting.scene
    views = scene.adapter.encode([sitting.image, *map(load_image, paths[1:])], "low")
    found = scene.features(scene.candidates(example.prompt, names), [(view,) for view in views])
    stored = features.to_bytes(dict(zip(names, found, strict=True)))
    fields = {"losses": dict(zip(names, losses, strict=True)), "drawn_from": example.image}
    return Outcome(fields, {features.FILE: stored})
