"""A look that a search took, and what the model read there."""

from dataclasses import dataclass, field

from autov_cli.pipeline.overviews import Overview
from autov_cli.ranker.sight import Sight
from autov_cli.ranker.trust import Evidence, Reading
from autov_cli.types import WHOLE, Box, Candidate, Detail, Reply


@dataclass(eq=False)
class Place:
    name: str
    candidate: Candidate
    sight: Sight
    page: Overview  # that it started from
    belief: float  # that the answer is in it
    # By the detail of the page beside the window, a draft and its chance of being right.
    readings: dict[Detail, Reading] = field(default_factory=dict)
    chances: dict[Detail, float] = field(default_factory=dict)

    @property
    def detail(self) -> Detail:
        """Of its likeliest draft."""
        return max(self.chances, key=self.chances.__getitem__, default="low")

    @property
    def chance(self) -> float:
        return self.chances.get(self.detail, 0)

    @property
    def draft(self) -> Reply:
        return self.readings[self.detail].draft

    @property
    def evidence(self) -> Evidence:
        return self.readings[self.detail].evidence

    def region(self, detail: Detail) -> Box:
        """What the model is shown closely."""
        return (detail == "low" and self.candidate.box) or WHOLE

    def note(
        self, detail: Detail, draft: Reply, evidence: Evidence, is_proposed: bool = False
    ) -> None:
        verdicts = self.sight.score, self.sight.holds, self.page.sight.holds
        view = self.candidate.box is not None, detail != "low"
        self.readings[detail] = Reading(draft, *verdicts, *view, evidence, is_proposed)
