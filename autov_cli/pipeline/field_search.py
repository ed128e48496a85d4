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
from autov_cli.reader.labels import Label, placed
from autov_cli.reader.layout import Print, in_fractions, plain
from autov_cli.reader.numerals import lookalikes, numeral_in, quoted, twins, values_beside
from autov_cli.types import FOUND, Candidate, Detail, Reply

# Below this chance a field is null. With weights for fields, most drafts there are wrong anyway.
_PRESENT = {"field_trust": 0.55, "trust": 0.4}
_FEW_LOOKALIKES, _MOST_PROPOSALS, _MOST_ROWS = 3, 3, 30
_BY_A_STRAY = 0.8  # the chance that the value is in the row of a draft that cannot be it
_SIMILAR = 55  # of 100
_LETTER = re.compile(r"[^\W\d]")


@dataclass
class FieldSearch(Search):
    suits: Callable[[str], float] = field(kw_only=True)  # a draft as the value, from 0 to 1

    @property
    def trust_key(self) -> str:
        """A choice need not be printed, so it is judged as a question's answer is."""
        assert self.plan.card
        is_fitted = "field_trust" in self.plan.card.search and not self.plan.choices
        return "field_trust" if is_fitted else "trust"

    @property
    def is_absent(self) -> bool:
        return self.presence < _PRESENT[self.trust_key]

    @property
    def presence(self) -> float:
        """The chance that the document has the field at all."""
        return self.trust.presence(self.readings, [self.suits(n.draft.text) for n in self.readings])

    def run(self, overviews: Sequence[Overview], pages: int) -> Steps[None]:
        yield from super().run(overviews, pages)
        # Weights that were fitted on drafts alone would believe whatever the print proposes, and
        # another model replies for itself from the winning view.
        may_propose = self.trust_key == "field_trust" and not self.plan.transferred
        if may_propose and (self.best.chance < SURE or not self.best.evidence.printed):
            yield from self._weigh_print()

    def _weight(self, draft: str) -> float:
        return self.suits(draft)

    def _is_document(self, page: Overview) -> bool:
        return page.is_document(may_be_chart=False)

    def _glance(self, page: Overview) -> Steps[None]:
        if page.labelled < LIKELY_LABEL and self._is_document(page) and not self.plan.choices:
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
        """The model says how likely it finds what the print has in place of its drafts."""
        page = self.best.page
        printed: Print = yield looks.ReadPrint(self.plan, page.candidate.sheet)
        views = [(n, detail) for n in self.drafted for detail in n.readings if n.page is page]
        views.sort(key=lambda view: -view[0].chances[view[1]])
        drafts = [place.readings[detail].draft.text.removesuffix(".") for place, detail in views]
        strays = [each for each in drafts if self.suits(each) < 1]
        likely = [each for each in page.labels if each.chance > LIKELY_LABEL]
        labels = likely or _rows_of(strays, printed)
        known = {_gist(each, printed) for each in drafts if each not in strays}
        texts = [
            text
            for text in dict.fromkeys(_proposals(drafts, strays, labels, printed))
            if len(plain(text)) > 1 and self.suits(text) == 1 and _gist(text, printed) not in known
        ]
        labels = [*dict.fromkeys([*labels, *page.labels])]
        labelled = max([self._labelled, *(each.chance for each in labels)])
        for number, text in enumerate(texts[:_MOST_PROPOSALS], 1):
            seen = {n: evidence(text, printed, n[0].region(n[1]), labels) for n in views}
            source, detail = max(views, key=lambda n: (seen[n].nearly_printed, _sharpness(*n)))
            shown = replace(self.plan, detail=detail)
            (loss,) = yield looks.MeasureLoss(shown, (source.candidate,), f"{text}.")
            place = replace(source, name=f"print-{number}", readings={}, chances={})
            found = seen[source, detail]._replace(has_label=labelled)
            place.note(detail, Reply(f"{text}.", False, math.exp(-loss)), found, is_proposed=True)
            self.places.append(place)
        self._judge()


def _rows_of(strays: Sequence[str], page: Print) -> list[Label]:
    """A model that answers with a rate, or with a label in another language, has found the row."""
    for draft in dict.fromkeys(strays):
        spans, likeness = closest_print(draft, page)
        for span in reversed(
            spans[-_MOST_ROWS:] * (likeness == 1)
        ):  # sums follow the items that they add up
            label = placed(page, range(span[0], span[-1] + 1))
            has_rate = page.words[page.terms[span[-1]].word][0].count("%")
            if (has_rate or "%" not in draft) and values_beside(label, page):
                return [replace(label, chance=_BY_A_STRAY, exactness=_BY_A_STRAY)]
    return []


def _proposals(
    drafts: Sequence[str], strays: Sequence[str], labels: Sequence[Label], page: Print
) -> Iterator[str]:
    """`drafts` has the best first. The reader spells no capitals, so a scan gives only numbers."""
    for draft in dict.fromkeys([drafts[0], *strays]):
        if "%" in draft and draft in strays:
            continue
        if page.is_own and (spans := closest_print(draft, page)[0]):
            yield quoted(spans[0], page)
            continue
        for index in (twins(draft, page) or lookalikes(draft, page))[:1]:
            said, found = numeral_in(draft), page.terms[index].spelled
            if fuzz.ratio(said, found) > _SIMILAR:
                whole = quoted([index], page)
                yield draft.replace(said, found) if _LETTER.search(draft + whole) else whole
    for value in (each for label in labels for each in values_beside(label, page)):
        is_near = any(fuzz.ratio(plain(value), plain(each)) > _SIMILAR for each in drafts)
        if (strays or is_near) and (page.is_own or not _LETTER.search(value)):
            yield value


def _gist(text: str, page: Print) -> str:
    """What a proposal must differ in from every draft."""
    return plain(text if page.is_own else numeral_in(text))


def _sharpness(place: Place, detail: Detail) -> float:
    """Tiles for the page's whole area."""
    return 1 / area(place.region(detail)) if detail == "low" else 4
