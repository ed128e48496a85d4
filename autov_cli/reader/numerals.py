"""The numbers on a page that could be mistaken for a reply, or meant in its place."""

import re

from rapidfuzz import fuzz

from autov_cli.reader.labels import Label
from autov_cli.reader.layout import NUMERAL, Print, plain

# With its signs, and with groups of three digits that only a space sets apart.
_VALUE = re.compile(r"\S*\d(?:\S| (?=\d{3}(?!\d)))*")


def numeral_in(text: str) -> str:
    """The longest one, or nothing."""
    return max(re.findall(NUMERAL, text), key=len, default="")


def lookalikes(reply: str, page: Print) -> list[int]:
    """A term for each value that is written as the reply's number is, the most similar first."""
    if not (said := numeral_in(reply)):
        return []
    form = _form(said)
    found = {
        page.terms[n].text: n for n in reversed(page.numerals) if _form(page.text([n])) == form
    }
    return [found[text] for text in sorted(found, key=lambda text: -fuzz.ratio(text, plain(said)))]


def values_beside(label: Label, page: Print) -> list[str]:
    """The words with digits that follow a label in its row."""
    words, last = list[int](), page.terms[label.span[-1]]
    while len(words) < 12 and (index := page.row_neighbour(last.box, 1)) is not None:
        words.append((last := page.terms[index]).word)
    return _VALUE.findall(" ".join(page.words[n][0] for n in dict.fromkeys(words)))


def _form(numeral: str) -> tuple[str, int]:
    """Alike for all amounts with two decimals, for all times, and for all dates."""
    groups, marks = re.findall(r"\d+", numeral), re.sub(r"\d", "", numeral).replace(",", ".")
    if not marks:
        return "", len(numeral) > 3
    if {*marks} == {"."} and all(len(each) == 3 for each in groups[1:-1]):
        return ".", len(groups[-1])
    return (":", 0) if marks[0] == ":" else ("-", len(marks))
