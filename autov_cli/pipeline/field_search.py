"""The search for one field, whose value has a type and stands in the print as it is wanted."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from rapidfuzz import fuzz

from autov_cli.candidates.windows import area
from autov_cli.pipeline import looks
from autov_cli.pipeline.leads import Lead
from autov_cli.pipeline.looks import Steps
from autov_cli.pipeline.overviews import Overview
from autov_cli.pipeline.places import Place
from autov_cli.pipeline.search import LIKELY_LABEL, SURE, Search
from autov_cli.reader.evidence import closest_print, evidence
from autov_cli.reader.labels import placed
from autov_cli.reader.layout import Print, in_fractions, plain
from autov_cli.reader.numerals import lookalikes, numeral_in, values_beside
from autov_cli.types import FOUND, Candidate, Detail, Reply

PRESENT = 0.4  # below this chance a field is null; a lost value is worse than a flagged one
_FEW_LOOKALIKES, _MOST_PROPOSALS = 3, 3
_SIMILAR = 55  # of 100


@dataclass
class FieldSearch(Search):
    suits: Callable[[str], float] = field(kw_only=True)  # a draft as the value, from 0 to 1

    trust_key = "field_trust"

    @property
    def presence(self) -> float:
        """The chance that the document has the field at all."""
        return self.trust.presence(self.readings)

    def run(self, overviews: Sequence[Overview], pages: int) -> Steps[None]:
        yield from super().run(overviews, pages)
        # Another model, or a list of choices, replies for itself from the winning view.
        is_ours = not (self.plan.transferred or self.plan.choices)
        if is_ours and self.trust.weighs_proposals:
            yield from self._weigh_print()

    def _weight(self, draft: str) -> float:
        return self.suits(draft)

    def _is_document(self, page: Overview) -> bool:
        return page.is_document(may_be_chart=False)

    def _glance(self, page: Overview) -> Steps[None]:
        if page.labelled < LIKELY_LABEL and self._is_document(page):
            yield from self._follow_form(page)
        yield from super()._glance(page)

    def _follow_form(self, page: Overview) -> Steps[None]:
        """A blurred draft still has the value's form, and a page has few dates or times."""
        whole = next(each for each in self.places if each.candidate == page.candidate)
        yield from self.draft([whole])
        printed: Print = yield looks.ReadPrint(self.plan, sheet := page.candidate.sheet)
        if 0 < len(alike := lookalikes(whole.draft.text, printed)) <= _FEW_LOOKALIKES:
            place = placed(printed, range(alike[0], alike[0] + 1))
            window = Candidate(FOUND, place.window(page.size), sheet)
            lead = Lead(window, 0.5, page, in_fractions(place.box, page.size))
            yield from self.draft([(yield from self._visit(self._known_as(lead)))])

    def _weigh_print(self) -> Steps[None]:
        """The model says how likely it finds what the print has in place of its best draft."""
        best, sheet = self.best, self.best.candidate.sheet
        if best.chance >= SURE and best.evidence.printed:
            return
        printed: Print = yield looks.ReadPrint(self.plan, sheet)
        known = {_gist(each.draft.text, printed) for each in self.readings}
        texts = [
            text
            for text in dict.fromkeys(_proposals(best, printed))
            if self.suits(text) == 1 and _gist(text, printed) not in known
        ]
        views = [(n, detail) for n in self.drafted for detail in n.readings if n.page is best.page]
        for number, text in enumerate(texts[:_MOST_PROPOSALS], 1):
            seen = {
                view: evidence(text, printed, view[0].region(view[1]), best.page.labels)
                for view in views
            }
            source, detail = max(views, key=lambda n: (seen[n].nearly_printed, _sharpness(*n)))
            shown = replace(self.plan, detail=detail)
            (loss,) = yield looks.MeasureLoss(shown, (source.candidate,), f"{text}.")
            place = replace(source, name=f"print-{number}", readings={}, chances={})
            found = seen[source, detail]._replace(has_label=self._labelled)
            place.note(detail, Reply(f"{text}.", False, math.exp(-loss)), found, is_proposed=True)
            self.places.append(place)
        self._judge()


def _proposals(best: Place, page: Print) -> Iterator[str]:
    """The reader spells no capitals, so from a scan only numbers are proposed."""
    draft = best.draft.text.removesuffix(".")
    if page.is_own and (own := closest_print(draft, page)):
        yield own
    for index in lookalikes(draft, page)[:1]:
        said, found = numeral_in(draft), page.text([index])
        if fuzz.ratio(said, found) > _SIMILAR:
            yield draft.replace(said, found)
    label = max(best.page.labels, key=lambda each: each.chance, default=None)
    if label and label.chance > LIKELY_LABEL and numeral_in(draft):
        values = values_beside(label, page)
        yield from (each for each in values if page.is_own or not re.search("[a-z]", each))


def _gist(text: str, page: Print) -> str:
    """What a proposal must differ in from every draft."""
    return plain(text if page.is_own else numeral_in(text))


def _sharpness(place: Place, detail: Detail) -> float:
    """Tiles for the page's whole area."""
    return 1 / area(place.region(detail)) if detail == "low" else 4
