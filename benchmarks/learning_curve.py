"""Cross-validate the ranker on a growing share of graded labels, to see whether more would pay.

python benchmarks/learning_curve.py LABELS [LABELS ...]
"""

import sys
from pathlib import Path

import numpy as np
import torch

from autov_cli.evaluation.summary import intervals
from autov_cli.ranker.filters import apply_filters
from autov_cli.ranker.net import RankerNet
from autov_cli.training.dataset import collate, read_labels, split_by_image
from autov_cli.training.loop import Trainer
from autov_cli.training.recipe import Recipe
from autov_cli.types import ORIGINAL

FOLDS, SHARES, RECIPE = 3, (0.25, 0.5, 1), Recipe()


def trained(questions, candidates):
    train, validation = split_by_image(questions, RECIPE.validation, RECIPE.seed)
    train = [train[index] for index in apply_filters([each.losses for each in train]).kept]
    width = train[0].features()[0].visual.shape[-1]
    torch.manual_seed(RECIPE.seed)
    net = RankerNet(width, RECIPE.hidden, len(candidates), RECIPE.cues, RECIPE.gate, RECIPE.dropout)
    Trainer(net, candidates, RECIPE, "cpu").fit(train, validation, lambda b, _: b, lambda _: None)
    return net.eval()


@torch.no_grad()
def grade_of_pick(net, question, candidates):
    inputs = collate([question], candidates, RECIPE.weighted).inputs
    scores = net(*inputs._replace(visual=inputs.visual.float(), text=inputs.text.float()))
    scores[question.names.index(ORIGINAL)] += RECIPE.margin
    return question.grades[scores.argmax()]


def main():
    labels = read_labels([Path(each) for each in sys.argv[1:]])
    questions, candidates = labels.questions, labels.candidates
    places, folds = np.array([divmod(int(q.image, 16) % (100 * FOLDS), FOLDS) for q in questions]).T
    grades = np.zeros((len(questions), len(SHARES)))
    for column, share in enumerate(SHARES):
        for fold in range(FOLDS):
            seen = np.flatnonzero((folds != fold) & (places < 100 * share))
            net = trained([questions[index] for index in seen], candidates)
            for index in np.flatnonzero(folds == fold):
                grades[index, column] = 100 * grade_of_pick(net, questions[index], candidates)
    for detail in labels.pools:
        rows = [index for index, each in enumerate(questions) if each.detail == detail]
        gains = grades[rows, -1:] - grades[rows, :-1]
        bounds = intervals(gains, [questions[index].image for index in rows])
        print(f"{detail}, n = {len(rows)}: scores {grades[rows].mean(0).round(1)} at {SHARES}")
        for share, gain, (low, high) in zip(SHARES, gains.mean(0), bounds, strict=False):
            print(f"  all against {share:.0%}: {gain:+.1f} ({low:+.1f} to {high:+.1f})")


if __name__ == "__main__":
    main()
