"""What a page's print says about a reply: a second reader, whose mistakes are not the model's."""

from collections.abc import Iterator, Sequence
from heapq import nsmallest
from itertools import accumulate

from rapidfuzz import fuzz

from autov_cli.candidates.windows import shared
from autov_cli.ranker.trust import Evidence
from autov_cli.reader.labels import Label
from autov_cli.reader.layout import Print, around, plain
from autov_cli.reader.numerals import is_repunctuated, lookalikes, numeral_in
from autov_cli.types import WHOLE, Box

_NEARLY = 70  # a similarity of 100
_MOST_PLACES = 30  # a table can have one value thousands of times
_DOCUMENT = 100  # letters; a page with more is mostly print


def evidence(reply: str, page: Print, region: Box, labels: Sequence[Label]) -> Evidence:
    """`region` is what the model was shown closely, and `labels` are those on this page."""
    spans, likeness = closest_print(reply, page, region)
    rows, said = [each.box[1] for each in labels] or [0], plain(numeral_in(reply))
    nearest = nsmallest(
        _MOST_PLACES, spans, lambda n: min(abs(page.terms[n[0]].box[1] - y) for y in rows)
    )
    others = sum(page.terms[n].text != said for n in lookalikes(reply, page))
    crowd = others / (1 + others)
    found = [_at(page, span, labels, crowd) for span in sorted(nearest)]
    best = max(found, key=lambda n: n.labelled - n.claimed / 2, default=Evidence(crowded=crowd))
    return best._replace(
        has_print=min(1, page.letters / _DOCUMENT),
        printed=float(likeness == 1),
        nearly_printed=likeness,
        refuted=float(page.is_own and likeness < 1),
        repunctuated=float(is_repunctuated(reply, page)),
        alone=float(likeness == 1 and bool(said) and not others),
        has_exact_label=max((each.exactness for each in labels), default=0),
    )


def closest_print(reply: str, page: Print, region: Box = WHOLE) -> tuple[list[list[int]], float]:
    """The terms of each place that is most like a reply, and how alike they are from 0 to 1."""
    places = [*_occurrences(plain(reply), page, page.in_pixels(region))]
    closest = max((likeness for _, likeness in places), default=0)
    return [span for span, likeness in places if likeness == closest], closest


def _occurrences(said: str, page: Print, region: Box) -> Iterator[tuple[list[int], float]]:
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


def _at(page: Print, span: list[int], labels: Sequence[Label], crowd: float) -> Evidence:
    terms = page.terms
    first = around([terms[n].box for n in span if terms[n].phrase == terms[span[0]].phrase])
    is_label = any(span[0] in each.span and span[-1] in each.span for each in labels)
    naming = [each for each in labels if not is_label and each.names(first, page)]
    labelled = sum(each.chance for each in naming)
    # A label above one of many such numbers may head a column of them.
    singling = [n for n in naming if not crowd or first[1] < n.box[3] or first[0] > n.box[2]]
    before = page.row_neighbour(first, -1)
    beside = page.phrases[terms[before].phrase] if before is not None else ()
    has_words = any(
        terms[n].text.isalpha() and len(terms[n].text) > 2 for n in beside if n <= (before or 0)
    )
    return Evidence(
        labelled=labelled,
        exactly_labelled=max((each.exactness for each in singling), default=0),
        crowded=crowd * max(0, 1 - 2 * sum(each.chance for each in singling)),
        claimed=float(is_label or (has_words and not labelled)),
        cut_short=float(span[-1] + 1 in page.phrases[terms[span[-1]].phrase]),
    )
