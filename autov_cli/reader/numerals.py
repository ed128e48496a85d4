"""The numbers on a page that could be mistaken for a reply, or meant in its place."""

import re
from collections.abc import Sequence

from rapidfuzz import fuzz

from autov_cli.reader.labels import Label
from autov_cli.reader.layout import NUMERAL, Print, plain

# With its signs, and with groups of three digits that only a space sets apart.
_VALUE = re.compile(r"(?<!\S)\S*\d(?:\S|(?<=\d) (?=\d{3}(?!\d)))*")
_GLUED_LABEL = re.compile(r"^\S*?[^\W\d]\.?:")
_LONGEST_ROW, _MOST_GROUPS = 12, 4  # terms, and groups of three digits


def numeral_in(text: str) -> str:
    """The longest one, or nothing."""
    return max(re.findall(NUMERAL, text), key=len, default="")


def lookalikes(reply: str, page: Print) -> list[int]:
    """A term for each value that is written as the reply's number is, the most similar first."""
    if not (said := numeral_in(reply)):
        return []
    form = _form(said)
    found = {
        page.terms[n].text: n
        for n in reversed(page.numerals)
        if _form(page.terms[n].spelled) == form
    }
    return [found[text] for text in sorted(found, key=lambda text: -fuzz.ratio(text, plain(said)))]


def twins(reply: str, page: Print) -> list[int]:
    """The terms that have the digits of the reply's number, whatever their separators."""
    digits = plain(numeral_in(reply))
    return [index for index in page.numerals if page.terms[index].text == digits]


def is_repunctuated(reply: str, page: Print) -> bool:
    """As 9:50 or 950 is for a printed 9.50. The reader may miss a mark, so bare digits pass."""
    printed = [page.terms[index].spelled for index in twins(reply, page)]
    form = _form(numeral_in(reply))
    return bool(printed) and not any(each.isdigit() or _form(each) == form for each in printed)


def quoted(span: Sequence[int], page: Print) -> str:
    """Terms with all that belongs to them, such as a sign or more groups of digits."""
    first, last = page.terms[span[0]], page.terms[span[-1]]
    phrase = page.phrases[first.phrase]
    start = max(first.word - _MOST_GROUPS, page.terms[phrase[0]].word)
    stop = max(last.word, min(last.word + _MOST_GROUPS, page.terms[phrase[-1]].word))
    text = _words(page, start, stop)
    left = len(text) - len(_words(page, first.word, stop))
    right = len(_words(page, start, last.word))
    for value in _VALUE.finditer(text):
        if value.start() < right and value.end() > left:
            left, right = min(left, value.start()), max(right, value.end())
    return _GLUED_LABEL.sub("", text[left:right]).rstrip(",;.")


def values_beside(label: Label, page: Print) -> list[str]:
    """The values with digits that follow a label in its row."""
    found, index = list[int](), label.span[-1]
    while (
        len(found) < _LONGEST_ROW
        and (after := page.row_neighbour(page.terms[index].box, 1)) is not None
    ):
        found.append(index := after)
    return [*dict.fromkeys(quoted([n], page) for n in found if page.terms[n].text.isdigit())]


def _words(page: Print, first: int, last: int) -> str:
    return " ".join(word for word, _ in page.words[first : last + 1])


def _form(numeral: str) -> tuple[str, int]:
    """Alike for all amounts with two decimals, for all times, and for all dates."""
    groups, marks = re.findall(r"\d+", numeral), re.sub(r"\d", "", numeral).replace(",", ".")
    if not marks:
        return "", len(numeral) > 3
    if {*marks} == {"."} and all(len(each) == 3 for each in groups[1:-1]):
        return ".", len(groups[-1])
    return (":", 0) if marks[0] == ":" else ("-", len(marks))
