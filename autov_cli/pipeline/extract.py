"""Named fields from one document: a search for each, over tiles that they share."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from autov_cli.data.schema import Field
from autov_cli.data.values import Value, as_printed, convert
from autov_cli.pipeline import looks, policy
from autov_cli.pipeline.field_search import FieldSearch
from autov_cli.pipeline.looks import Steps
from autov_cli.pipeline.plan import Plan
from autov_cli.pipeline.results import Extraction, FieldReading
from autov_cli.pipeline.search import SURE, Search
from autov_cli.reader.layout import Print
from autov_cli.reader.numerals import quoted, twins
from autov_cli.types import Candidate, Sheet

_NUMERALS = r"[\d\s.,'()$€£¥-]+"
_RATE, _STRAY_RATE = re.compile(r"%|(?<![a-z])(?:rate|per ?cent|pct)", re.IGNORECASE), 0.15


def extract(plan: Plan, fields: Sequence[Field], locale: str | None) -> Steps[Extraction]:
    values, readings, windows = {}, {}, list[Candidate]()
    for field in fields:
        value, readings[field.name] = yield from read_field(plan, field, locale, windows)
        values[field.name] = value.value
    return Extraction(values, readings)


def read_field(
    plan: Plan, field: Field, locale: str | None, windows: list[Candidate]
) -> Steps[tuple[Value, FieldReading]]:
    search = search_for(plan, field, locale, windows)
    plan, sheet = search.plan, Sheet()
    yield looks.Begin(plan, field.question, field.label)
    try:
        if plan.is_search:
            choice = yield from policy.find(plan, search)
            windows += [place.candidate for place in search.places]
            sheet, absence = choice.winner.sheet, 1 - search.presence
            if search.is_absent:
                if not plan.transferred:
                    return _missing(absence, sheet)
                choice = replace(choice, chance=0)  # a larger model may read what ours could not
            choice = yield from policy.reply_from_winner(field.question, choice)
        else:
            choice = yield from policy.answer(plan, field.question)
    except policy.NoChoiceError:
        return _missing(0, sheet)
    assert choice.reply
    text, chance, winner = choice.reply.text, choice.chance, choice.winner
    is_local = choice.reply.confidence is not None  # an endpoint cannot be held to an alphabet
    if field.kind == "number" and not suitability(field, locale, text) and is_local:
        (reply,) = yield looks.Respond(replace(choice.plan, alphabet=_NUMERALS), (winner,))
        text, chance = reply.text, 0
    value, text = convert(text, field, locale), as_printed(text)
    if value.value is None or (
        plan.is_search and (yield from _is_disputed(search, field, locale, text))
    ):
        chance *= 0.5
    place = *winner.sheet, winner.box_on_page
    return value, FieldReading(text, chance, chance < SURE, value.ambiguous, *place)


def search_for(
    plan: Plan, field: Field, locale: str | None, known: Sequence[Candidate] = ()
) -> FieldSearch:
    plan = replace(plan, choices=("yes", "no") if field.kind == "yes-no" else tuple(field.choices))
    suits = partial(suitability, field, locale)
    return FieldSearch(plan, tuple(known), suits=suits)


def suitability(field: Field, locale: str | None, text: str) -> float:
    """How well a draft serves as the field's value, from 0 to 1."""
    if field.kind in ("yes-no", "choice"):  # the model weighs the choices afterwards
        return 1
    if convert(text, field, locale) == Value(None):
        return 0
    # A rate often stands between a label and its amount.
    is_stray_rate = (
        field.kind == "number"
        and "%" in text
        and not _RATE.search(f"{field.name} {field.question}")
    )
    return _STRAY_RATE if is_stray_rate else 1


def _is_disputed(search: Search, field: Field, locale: str | None, text: str) -> Steps[bool]:
    """Whether the model and the print disagree."""
    if search.plan.choices:
        return False
    printed: Print = yield looks.ReadPrint(search.plan, (best := search.best).candidate.sheet)
    if best.readings[best.detail].is_proposed or (printed.is_own and not printed.has(text)):
        return True
    if field.kind != "number":
        return False
    # The same digits, but with a sign, more groups or another point. A scan may lose its point.
    quotes = {quoted([index], printed) for index in twins(text, printed)}
    values = {convert(n, field, locale).value for n in quotes if printed.is_own or not n.isdigit()}
    return bool(values - {None}) and convert(text, field, locale).value not in values


def _missing(chance: float, sheet: Sheet) -> tuple[Value, FieldReading]:
    return Value(None), FieldReading(None, chance, chance < SURE, False, *sheet, None)
