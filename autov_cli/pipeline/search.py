"""The search: look, go to the most promising window, and stop once a reply is sure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from autov_cli.pipeline import looks
from autov_cli.pipeline.leads import Lead, closer_leads, starts
from autov_cli.pipeline.looks import Steps
from autov_cli.pipeline.overviews import Overview
from autov_cli.pipeline.places import Place
from autov_cli.pipeline.plan import Plan
from autov_cli.ranker.trust import Reading, Trust, sigmoid
from autov_cli.reader.evidence import evidence
from autov_cli.reader.labels import Label
from autov_cli.reader.layout import Print, plain
from autov_cli.types import FOUND, ORIGINAL, TIGHT, WHOLE, Candidate, Detail

SURE = 0.8  # a reply with a lower chance of being right is marked for a check
MOST_WINDOWS = 40
_WINDOWS_A_MEGAPIXEL, _WINDOWS_A_PAGE = 2, 2
_BEFORE_TILES = 5  # windows
_LEGIBLE, _ENOUGH_LOOKS = 1, 3  # in log-odds, and a count
_PRICE = 0.04  # of a whole budget of windows, in the chance of a right reply
_PRICE_ONCE_FOUND = 0.03  # of one window
_POSSIBLE_LABEL, LIKELY_LABEL, _SURE_LABEL = 0.2, 0.35, 0.75  # chances
_WORTH_DRAFTING = 0.1  # the ranker's chance that a look's reply is right


@dataclass
class Search:
    plan: Plan
    known: Sequence[Candidate] = ()  # windows that are already encoded, and so nearly free
    places: list[Place] = field(default_factory=list)
    _leads: list[Lead] = field(default_factory=list)
    _labelled: float = 0  # the chance that the answer stands by a label, on any page

    @property
    def trust_key(self) -> str:
        """Names its weights in the ranker's card."""
        return "trust"

    @property
    def drafted(self) -> list[Place]:
        return [place for place in self.places if place.readings]

    @property
    def best(self) -> Place:
        return max(self.drafted, key=lambda place: place.chance)

    @property
    def readings(self) -> list[Reading]:
        return [each for place in self.places for each in place.readings.values()]

    @property
    def trust(self) -> Trust:
        assert self.plan.card
        return Trust(**self.plan.card.search[self.trust_key])

    def run(self, overviews: Sequence[Overview], pages: int) -> Steps[None]:
        """`pages` counts the file's pages, of which `overviews` may leave some out."""
        self._labelled = sum(each.labelled for each in overviews)
        for each, (belief, leads) in zip(overviews, starts(overviews), strict=True):
            name = ORIGINAL if pages == 1 else f"page-{each.candidate.sheet.page}"
            self.places.append(Place(name, each.candidate, each.sight, each, belief))
            self._offer(leads, belief, [])
        start = max(self.places, key=lambda place: place.belief)
        yield from self._draft_if_worth_it(start)
        if not (budget := _budget(start.page, len(overviews))):
            yield from self._glance(start.page)
        # In a large picture the tiles point better than the overview, so they come early.
        before = _BEFORE_TILES + len(overviews) - 1
        early = budget if start.page.is_ordinary else min(budget, before)
        yield from self._follow_leads(early, budget)
        yield from self._isolate_row()
        likeliest = max(self.places, key=lambda place: place.chance + place.belief / 2)
        if self._needs_attention(likeliest.page):
            yield from self._follow_attention(likeliest.page)
        yield from self._follow_leads(budget - early, budget)

    def next_lead(self) -> Lead | None:
        return max(self._leads, key=lambda each: each.promise, default=None)

    def draft(self, places: Sequence[Place], detail: Detail = "low") -> Steps[None]:
        if not (places := [each for each in places if detail not in each.readings]):
            return
        shown = tuple(place.candidate for place in places)
        drafts = yield looks.Draft(replace(self.plan, detail=detail), shown)
        for place, draft in zip(places, drafts, strict=True):
            printed: Print = yield looks.ReadPrint(self.plan, place.candidate.sheet)
            found = evidence(draft.text, printed, place.region(detail), place.page.labels)
            place.note(detail, draft, found._replace(has_label=self._labelled))
        self._judge()

    def closer_than(self, page: Place) -> Steps[Place]:
        """A label's window that confirms an overview's draft, or else that overview."""
        if label := max(page.page.labels, key=lambda each: each.chance, default=None):
            yield from self._read_row(label, page.page)
        same = (n for n in self.drafted if plain(n.draft.text) == plain(page.draft.text))
        return next((each for each in same if each.candidate.box), page)

    def _judge(self) -> None:
        chances = iter(self.trust.chances(self.readings))
        for place in self.drafted:
            for detail, (draft, *_) in place.readings.items():
                place.chances[detail] = next(chances) * self._weight(draft.text)

    def _weight(self, draft: str) -> float:
        return 1

    def _is_document(self, page: Overview) -> bool:
        return page.is_document(may_be_chart=True)

    def _glance(self, page: Overview) -> Steps[None]:
        """On one ordinary page: two labels at most, or else the map's best window in a document."""
        is_document = self._is_document(page)
        least = _POSSIBLE_LABEL if is_document else _SURE_LABEL
        for is_first in (True, False):
            if not (lead := self.next_lead()) or self._chance >= SURE:
                return
            if (lead.row and lead.promise > least) or (is_first and is_document):
                yield from self.draft([(yield from self._visit(lead))])

    def _follow_leads(self, count: int, budget: int) -> Steps[None]:
        for _ in range(count):
            # Once several looks could read the place, one more would say nothing new.
            legible = sum(min(n.sight.holds, n.sight.score) > _LEGIBLE for n in self.places)
            if not (lead := self.next_lead()) or self._chance >= SURE or legible >= _ENOUGH_LOOKS:
                return
            gain = (1 - self._chance) * (1 if lead.row else sigmoid(lead.page.sight.gain))
            if lead.promise * gain < (_PRICE_ONCE_FOUND if self._has_found else _PRICE / budget):
                return
            place = yield from self._visit(lead)
            yield from self.draft([place]) if lead.row else self._draft_if_worth_it(place)

    def _isolate_row(self) -> Steps[None]:
        """The model may have read a neighbour's value, so it is shown only the label's row."""
        labels = [(n, p.page) for p in self.drafted if p.candidate.box for n in p.page.labels]
        if not labels or (self._chance >= SURE and self.best.evidence.labelled > LIKELY_LABEL):
            return
        label, page = max(labels, key=lambda each: each[0].chance)
        if label.chance > LIKELY_LABEL and self._is_document(page):
            yield from self._read_row(label, page)

    def _read_row(self, label: Label, page: Overview) -> Steps[None]:
        window = Candidate(FOUND, label.window(page.size, is_close=True), page.candidate.sheet)
        yield from self.draft([(yield from self._visit(Lead(window, label.chance, page)))])

    def _needs_attention(self, page: Overview) -> bool:
        if self._chance >= SURE or (self.drafted and self.best.evidence.labelled > _SURE_LABEL):
            return False
        # A large picture's tiles cannot read a small patch of print; they only help to find it.
        return page.is_ordinary or page.is_filled or not self._has_found

    def _follow_attention(self, page: Overview) -> Steps[None]:
        """The window that the model looks at, beside several tiles if there is much to read."""
        sheet, is_sparse = page.candidate.sheet, not self._is_document(page)
        detail: Detail = "low" if page.is_ordinary and is_sparse else "medium"
        # A window that cuts a label from its value misleads, so the page also answers alone.
        shown = [n for n in self.places if n.candidate == page.candidate and page.is_ordinary]
        if not page.shows_all:
            tiled = replace(self.plan, pool=(TIGHT,), detail=detail)
            (tight,) = yield looks.Propose(tiled, tiled.pool, sheet)
            lead = Lead(Candidate(FOUND, tight.box, sheet), 0.5, page)
            shown.append((yield from self._visit(self._known_as(lead))))
        yield from self.draft(shown, detail)

    def _visit(self, lead: Lead) -> Steps[Place]:
        printed: Print = yield looks.ReadPrint(self.plan, lead.candidate.sheet)
        tilt = printed.tilt_near(printed.in_pixels(lead.candidate.box or WHOLE))
        lead = replace(lead, candidate=replace(lead.candidate, tilt=tilt))
        if place := next((each for each in self.places if each.candidate == lead.candidate), None):
            return place
        (sight,) = yield looks.Survey(self.plan, (lead.candidate,))
        name = f"{FOUND}-{1 + sum(each.candidate.name == FOUND for each in self.places)}"
        place = Place(name, lead.candidate, sight, lead.page, _belief(lead.promise, sight.holds))
        self.places.append(place)
        self._leads = [each for each in self._leads if not each.is_served_by(place.candidate)]
        self._offer(closer_leads(lead, sight), place.belief, self.places)
        return place

    def _draft_if_worth_it(self, place: Place) -> Steps[None]:
        if sigmoid(place.sight.score) > _WORTH_DRAFTING:
            yield from self.draft([place])

    def _offer(self, leads: Sequence[Lead], belief: float, seen: Sequence[Place]) -> None:
        for lead in map(self._known_as, leads):
            if not any(lead.is_served_by(each.candidate) for each in seen):
                self._leads.append(replace(lead, promise=belief * lead.promise))

    def _known_as(self, lead: Lead) -> Lead:
        return replace(lead, candidate=next(filter(lead.is_served_by, self.known), lead.candidate))

    @property
    def _chance(self) -> float:
        return max(place.chance for place in self.places)

    @property
    def _has_found(self) -> bool:
        """A window that likely holds the answer has given a draft that is printed in it."""
        windows = (each for each in self.drafted if each.candidate.box)
        return any(each.belief > 0.5 and each.evidence.nearly_printed for each in windows)


def _budget(start: Overview, pages: int) -> int:
    """The most windows to follow. One ordinary page needs none."""
    pixels = 0 if start.is_ordinary else math.prod(start.size)
    windows = _WINDOWS_A_MEGAPIXEL * pixels / 1e6 + _WINDOWS_A_PAGE * (pages - 1)
    return min(MOST_WINDOWS, round(windows) + 3) if windows else 0


def _belief(promise: float, holds: float) -> float:
    """A close look says more than the look that proposed it, so that one counts by half."""
    prior = min(max(promise, 1e-6), 0.9)
    return sigmoid(holds + 0.5 * math.log(prior / (1 - prior)))
