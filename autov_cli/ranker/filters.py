"""The paper's two filters on labelled questions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# The paper gives no thresholds; these quantiles are ours.
FLAT_SHARE = 0.20
HARD_SHARE = 0.05


@dataclass(frozen=True)
class Filtered:
    kept: list[int]  # indices
    flat: int  # dropped because the candidates' losses hardly differ
    hard: int  # dropped because the loss is very high whatever the candidate

    def __str__(self) -> str:
        return (
            f"the filters keep {len(self.kept):,}, and drop {self.flat:,} whose candidates hardly "
            f"differ and {self.hard:,} with a very high loss"
        )


def apply_filters(losses: Sequence[Sequence[float]]) -> Filtered:
    """`losses` has one item per question, with a loss per candidate."""
    if not losses:
        return Filtered([], 0, 0)
    variances = np.array([np.var(each) for each in losses])
    means = np.array([np.mean(each) for each in losses])
    # Thresholds are values of the data, so that a handful of questions loses none.
    flat = (variances < np.quantile(variances, FLAT_SHARE, method="lower")) | (variances == 0)
    hard = ~flat & (means > np.quantile(means, 1 - HARD_SHARE, method="higher"))
    return Filtered(np.flatnonzero(~flat & ~hard).tolist(), int(flat.sum()), int(hard.sum()))
