"""What a page's print says about a reply: a second reader, whose mistakes are not the model's."""

from collections.abc import Iterator, Sequence
from heapq import nsmallest
from itertools import accumulate

from rapidfuzz import fuzz

from autov_cli.candidates.windows import shared
from autov_cli.ranker.trust import Evidence
from autov_cli.reader.labels import Label
from autov_cli.reader.layout import Print, around, plain
from autov_cli.reader.numerals import lookalikes, numeral_in
from autov_cli.types import WHOLE, Box

_NEARLY = 70  # a similarity of 100
_MOST_PLACES = 30  # a table can have one value thousands of times
_CROWD = 4  # other values of the reply's form
_DOCUMENT = 100  # letters; a page with more is mostly print


def evidence(reply: str, page: Print, region: Box, labels: Sequence[Label]) -> Evidence:
    """`region` is what the model was shown closely, and `labels` are those on this page."""
    places = [*_occurrences(plain(reply), page, page.in_pixels(region))]
    closest = max((likeness for _, likeness in places), default=0)
    spans = [span for span, likeness in places if likeness == closest]
    rows = [each.box[1] for each in labels] or [0]
    nearest = nsmallest(
        _MOST_PLACES, spans, lambda n: min(abs(page.terms[n[0]].box[1] - y) for y in rows)
    )
    found = [_at(page, span, closest, labels) for span in sorted(nearest)]
    best = max(found, key=lambda n: n.labelled - n.claimed / 2, default=Evidence())
    others = [n for n in lookalikes(reply, page) if page.terms[n].text != plain(numeral_in(reply))]
    return best._replace(
        has_print=min(1, page.letters / _DOCUMENT),
        alone=best.printed * (not others) * bool(numeral_in(reply)),
        crowded=min(1, len(others) / _CROWD) * max(0, 1 - 2 * best.labelled),
    )


def closest_print(reply: str, page: Print) -> str:
    """The print that is most like a reply, if any is nearly the same."""
    places = _occurrences(plain(reply), page, page.in_pixels(WHOLE))
    span, _ = max(places, key=lambda each: each[1], default=([], 0))
    return page.text(span) if span else ""


def _occurrences(said: str, page: Print, region: Box) -> Iterator[tuple[list[int], float]]:
    """The terms of each place that has the reply, and how alike the two are from 0 to 1."""
    shown = [index for index, term in enumerate(page.terms) if shared(term.box, region)]
    texts = [page.terms[index].text for index in shown]
    joined, starts = "".join(texts), [0, *accumulate(map(len, texts))]
    for first in range(len(shown)) if said else ():
        spans = []
        for stop in range(first + 1, len(starts)):
            if starts[stop] - starts[first] > 1.4 * len(said):
                break
            spans.append((fuzz.ratio(said, joined[starts[first] : starts[stop]]), stop))
        if spans and (best := max(spans))[0] > _NEARLY:
            yield shown[first : best[1]], (best[0] - _NEARLY) / (100 - _NEARLY)


def _at(page: Print, span: list[int], likeness: float, labels: Sequence[Label]) -> Evidence:
    terms = page.terms
    first = around([terms[n].box for n in span if terms[n].phrase == terms[span[0]].phrase])
    is_label = any(span[0] in each.span and span[-1] in each.span for each in labels)
    labelled = 0 if is_label else sum(each.chance for each in labels if each.names(first, page))
    before = page.row_neighbour(first, -1)
    beside = page.phrases[terms[before].phrase] if before is not None else ()
    has_words = any(
        terms[n].text.isalpha() and len(terms[n].text) > 2 for n in beside if n <= (before or 0)
    )
    return Evidence(
        printed=float(likeness == 1),
        nearly_printed=likeness,
        labelled=labelled,
        claimed=float(is_label or (has_words and not labelled)),
        cut_short=float(span[-1] + 1 in page.phrases[terms[span[-1]].phrase]),
    )
