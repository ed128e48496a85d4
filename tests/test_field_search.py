"""The search for a field: its type, its absence, and what the print proposes."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from world import CARD, PLAN, TRUST, World, line, prose

from autov_cli.candidates.windows import shared
from autov_cli.data.schema import parse_fields
from autov_cli.pipeline.extract import extract, search_for, suitability
from autov_cli.reader.evidence import evidence
from autov_cli.reader.labels import find_labels
from autov_cli.reader.layout import Print
from autov_cli.reader.numerals import lookalikes, quoted, values_beside
from autov_cli.types import WHOLE, Sheet

PROPOSING = {"right": TRUST["right"] | {"printed": 3, "is_proposed": -1, "proposal_likeness": 0.5}}
FITTED = replace(PLAN, card=replace(CARD, search=CARD.search | {"field_trust": TRUST | PROPOSING}))


def read(world, *fields, locale=None, plan=PLAN):
    return world.run(extract(plan, parse_fields(fields), locale))


def test_a_field_is_typed_and_placed():
    found = read(World(answer="$1.234,50."), "sum:number")
    assert found.values == {"sum": 1234.5} and not found.fields["sum"].check
    assert shared(found.fields["sum"].box, World.target)


def test_a_field_that_is_not_there_is_null():
    found = read(World(target=None), "sum:number")
    assert found.values == {"sum": None} and found.fields["sum"].text is None


def test_words_in_place_of_a_number_are_asked_again_and_flagged():
    world = World(size=(300, 200), answer="Cash.")
    found = read(world, "sum:number")
    assert found.values == {"sum": 13} and found.fields["sum"].check


def test_two_readings_are_flagged_until_a_locale_settles_them():
    found = read(World(answer="03/04/25"), "day:date")
    assert (
        found.values == {"day": None}
        and found.fields["day"].check
        and found.fields["day"].ambiguous
    )
    assert read(World(answer="03/04/25"), "day:date", locale="de_DE").values == {
        "day": "2025-04-03"
    }


@pytest.mark.parametrize(("printed", "is_flagged"), [("47", True), ("142", True), ("42", False)])
def test_a_value_that_a_pdfs_text_lacks_is_flagged(printed, is_flagged):
    world = World(words={Sheet(): line(f"Sum {printed}", 0.79, 0.703)}, is_own=True)
    assert read(world, "sum").fields["sum"].check == is_flagged


def test_another_model_is_asked_even_where_ours_finds_nothing():
    world, plan = World(target=None), replace(PLAN, transferred=True)
    found = world.run(extract(plan, parse_fields(["sum:number"]), None))
    assert found.values == {"sum": 7} and found.fields["sum"].check


def test_an_endpoints_reply_that_names_no_choice_costs_only_its_field():
    found = read(World(), "sum:number", "paid:cash|card")
    assert found.values == {"sum": 42, "paid": None} and found.fields["paid"].check


def test_fields_share_their_windows():
    one, two = World(), World()
    read(one, "a")
    read(two, "a", "b")
    assert set(two.surveyed) == set(one.surveyed)


def row(text, **options):
    return World(words={Sheet(): line(text, 0.79, 0.703)}, **options)


@pytest.mark.parametrize(
    ("printed", "said", "meant", "value"),
    [
        ("Sum 24.11", "24.", "24.11.", 24.11),
        ("Sum 8% $1.90", "8%.", "$1.90.", 1.9),
        ("Sum 1 234,56", "234.", "1 234,56.", 1234.56),
        ("MwSt 19% 224,88", "19%.", "224,88.", 224.88),
        ("Sum 1.637,24", "1.637.24.", "1.637,24.", 1637.24),
        ("Sum 8% 190.00", "8%.", "190.00.", 190),
        ("Sum (5.00)", "15.00.", "(5.00).", -5),
    ],
)
def test_the_model_can_take_the_printed_value_for_its_own(printed, said, meant, value):
    world = row(printed, answer=said, plausible=(meant,))
    found = read(world, "sum:number", plan=FITTED)
    assert found.values == {"sum": value} and found.fields["sum"].check


@pytest.mark.parametrize("is_own", [True, False])
@pytest.mark.parametrize(
    ("printed", "said", "value"),
    [
        ("-1234.50", "-1284.50", -1234.5),
        ("1 234,56", "284,56", 1234.56),
        ("(1,234.50)", "1,284.50", -1234.5),
    ],
)
def test_a_mended_value_is_whole_and_flagged(printed, said, value, is_own):
    world = row(f"Net {printed}", answer=said, plausible=(f"{printed}.",), is_own=is_own)
    found = read(world, "sum:number", plan=FITTED)
    assert found.values == {"sum": value} and found.fields["sum"].check


@pytest.mark.parametrize("is_own", [True, False])
@pytest.mark.parametrize(
    ("printed", "said", "is_flagged"),
    [
        ("-24.11", "24.11", True),
        ("(24.11)", "24.11", True),
        ("1 234,56", "234,56", True),
        ("24.11", "2411", True),
        ("24,11", "$24.11", False),
        ("Net:24.11", "24.11", False),
    ],
)
def test_the_printed_digits_with_another_value_are_flagged(printed, said, is_flagged, is_own):
    found = read(row(f"Sum {printed}", answer=said, is_own=is_own), "sum:number", plan=FITTED)
    assert found.fields["sum"].check == is_flagged


def test_a_choice_is_not_judged_by_whether_it_is_printed():
    keys = (search_for(FITTED, n, None).trust_key for n in parse_fields(["a", "b:yes-no", "c:x|y"]))
    assert [*keys] == ["field_trust", "trust", "trust"]


def test_a_label_over_a_column_singles_out_no_value():
    printed = page("Total", "3.19", "4.00", "9.99")
    printed = replace(
        printed, words=[(w, (x, y / 4, r, y / 4 + 0.004)) for w, (x, y, r, _) in printed.words]
    )
    (labels,) = find_labels('"total"', [printed])
    found = evidence("3.19", printed, WHOLE, labels)
    assert found.labelled > 0.5 and not found.exactly_labelled and found.crowded > 0.5


def test_a_misreading_that_the_model_finds_unlikely_is_not_taken():
    assert read(row("Sum 43.30", answer="47.30."), "sum:number", plan=FITTED).values == {
        "sum": 47.3
    }


def test_nothing_is_proposed_to_a_trust_that_was_not_fitted_for_it():
    assert read(row("Sum 24.11", answer="24.", plausible=("24.11.",)), "sum").values == {
        "sum": "24"
    }


@pytest.mark.parametrize(("is_own", "name"), [(True, "J. McGinn"), (False, "J. McGin")])
def test_only_a_pdfs_own_text_mends_words(is_own, name):
    world = row("Name: J. McGinn", answer="J. McGin.", plausible=("J. McGinn.",), is_own=is_own)
    assert read(world, "name", plan=FITTED).values == {"name": name}


def test_a_value_without_a_label_is_found_by_its_form():
    words = {Sheet(): prose() + line("19:52", 0.8, 0.703)}
    world = World((1500, 2000), decoy=(0.1, 0.1, 0.12, 0.11), words=words, answer="19:52.")
    world.blurred = "11:50."
    assert read(world, "time").values == {"time": "19:52"}
    assert len(world.surveyed) == 2


@pytest.mark.parametrize(
    ("spec", "is_doubted"),
    [
        ("tax:number", True),
        ("tax_rate:number", False),
        ("tax_rate:number=How much?", False),
        ("tax:number=What % is it?", False),
        ("tax", False),
    ],
)
def test_a_percentage_is_doubted_where_an_amount_is_wanted(spec, is_doubted):
    (field,) = parse_fields([spec])
    assert (suitability(field, None, "8%") < suitability(field, None, "8")) == is_doubted


def test_a_fields_name_is_its_label_unless_it_has_a_question():
    fields = parse_fields(["dueDate:date", "shop=Who sold it?", "paid:yes-no"])
    assert [each.label for each in fields] == ["due date", None, None]


def page(*rows):
    return Print([n for y, text in enumerate(rows) for n in line(text, 0.1, y / 50)], (2000, 2000))


def test_a_label_with_other_words_is_less_exact():
    (labels,) = find_labels('"date"', [page("Date 1.2.2024", "Due date 1.3.2024")])
    assert [round(each.exactness, 1) for each in labels] == [1, 0.6]


def test_amounts_dates_and_times_have_forms_of_their_own():
    printed = page("3.50 1.234,00 12,10", "30.08.2015 2015-09-01", "9:30 19:52:07", "4711")

    def like(reply):
        return [quoted([n], printed) for n in lookalikes(reply, printed)]

    assert {*like("$7.00")} == {"3.50", "1.234,00", "12,10"}
    assert like("30/06/2015") == ["30.08.2015", "2015-09-01"]
    assert like("19:52:00") == ["19:52:07", "9:30"]
    assert like("None.") == []


def test_a_value_among_many_of_its_form_needs_a_label():
    printed = page("Tea 1.10", "Jam 2.20", "Egg 3.30", "Oil 4.40", "Sum 11.00", "19:52")
    (labels,) = find_labels('"sum"', [printed])
    sum_, jam, time = (evidence(n, printed, WHOLE, labels) for n in ("11.00", "2.20", "19:52"))
    assert (sum_.crowded, jam.crowded, time.crowded) == (0, 0.8, 0)
    assert (sum_.alone, jam.alone, time.alone) == (0, 0, 1)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.text("0123456789.,:-$%(a²٣", min_size=1, max_size=8), max_size=6))
def test_whatever_is_proposed_stands_in_the_print(words):
    printed = page(text := " ".join(["Sum", *words]))
    ((label, *_),) = find_labels('"sum"', [printed])
    found = [quoted([n], printed) for word in words for n in lookalikes(word, printed)]
    assert all(each in text for each in found)
    assert all(each in text for each in values_beside(label, printed))
