"""The search's policy and geometry."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from world import PLAN, World, line, prose

from autov_cli.candidates.windows import area, shared, windows
from autov_cli.pipeline import looks, policy, search
from autov_cli.ranker.trust import SIGNS, Reading, fit_logistic, signs
from autov_cli.types import WHOLE, Reply, Sheet, turned
from autov_cli.vlm.loops import loops

QUICK = settings(max_examples=60, derandomize=True, deadline=None)
SIZES = st.sampled_from([(4000, 3000), (7680, 4320), (720, 16000), (9000, 600), (1240, 1754)])
PLACE = st.floats(0, 0.97)


def ask(world):
    return world.run(policy.answer(PLAN, "What is the code?"))


@QUICK
@given(SIZES, PLACE, PLACE)
def test_small_print_is_found_anywhere(size, x, y):
    target = (x, y, x + 18 / size[0], y + 12 / size[1])
    choice = ask(World(size, target))
    assert choice.reply.text == "42." and choice.chance > search.SURE
    assert shared(choice.winner.box, target) == pytest.approx(area(target), rel=0.02)


def test_it_goes_back_from_a_wrong_place():
    world = World(decoy=(0.1, 0.1, 0.12, 0.11))
    assert ask(world).reply.text == "42."
    assert shared(world.surveyed[1].box, world.decoy) and not shared(
        world.surveyed[1].box, world.target
    )


def test_a_place_that_the_overview_rules_out_is_still_found(monkeypatch):
    world, sight = World(), World._sight

    def blind_overview(world, candidate):
        seen = sight(world, candidate)
        return (
            seen if candidate.box else replace(seen, chances=np.eye(1, 64, dtype="f").reshape(8, 8))
        )

    monkeypatch.setattr(World, "_sight", blind_overview)
    assert ask(world).reply.text == "42." and len(world.surveyed) < 12


def test_a_legible_picture_costs_one_tile():
    world = World(size=(640, 480))
    assert ask(world).name == "original" and len(world.surveyed) == 1


@pytest.mark.parametrize(("brief", "name"), [(True, "original"), (False, "zoom-1")])
def test_a_whole_sentence_is_written_from_a_labels_window(brief, name):
    world = World(size=(640, 480), words={Sheet(): line("Code: 42", 0.78, 0.703)})
    assert world.run(policy.answer(replace(PLAN, brief=brief), world.question)).name == name


def test_the_page_alone_wins_over_a_window_that_confuses_the_model(monkeypatch):
    result = World._result

    def confused(world, look):
        if not isinstance(look, looks.Draft) or look.plan.detail == "low":
            return result(world, look)
        return [
            Reply("9.", False, 1e-4, length=2) if n.box else Reply("42.", False, 0.99, length=2)
            for n in look.candidates
        ]

    monkeypatch.setattr(World, "_result", confused)
    monkeypatch.setattr(World, "_reads", lambda *_: False)
    choice = ask(World(size=(2400, 2400), decoy=(0.1, 0.1, 0.12, 0.11), words={Sheet(): prose()}))
    assert (choice.name, choice.reply.text) == ("original", "42.")


def test_an_ordinary_page_costs_one_window_if_that_settles_it():
    world = World(size=(1240, 1754), words={Sheet(): prose(60)})
    choice = ask(world)
    assert (choice.reply.text, choice.plan.answer_detail, len(world.surveyed)) == ("42.", "low", 2)


@pytest.mark.parametrize(("words", "detail"), [(prose(2), "low"), (prose(60), "medium")])
def test_a_page_in_doubt_is_read_in_tiles_only_if_it_has_much_print(words, detail):
    world = World(size=(1000, 1000), target=None, words={Sheet(): words})
    assert ask(world).plan.answer_detail == detail


def test_a_small_picture_without_print_costs_one_tile_even_in_doubt():
    world = World(size=(640, 480), target=None)
    assert ask(world).name == "original" and len(world.surveyed) == 1


@QUICK
@given(st.integers(1, 20_000), st.integers(1, 20_000), st.integers(1, 30))
def test_a_search_that_finds_nothing_ends_within_its_budget(width, height, pages):
    world = World((width, height), target=None, pages=pages)
    assert ask(world).chance < 0.1
    assert len([each for each in world.surveyed if each.box]) <= search.MOST_WINDOWS + 1


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_the_page_and_its_turn_are_found(turn):
    choice = ask(World(pages=11, sheet=Sheet(9, turn)))
    assert (choice.reply.text, choice.winner.sheet) == ("42.", (9, turn))


def test_a_turn_that_the_second_look_denies_is_undone():
    world = World(seems_upright={0: 90})
    assert ask(world).winner.sheet.turn == 0 and world.surveyed[1].sheet.turn == 90


@pytest.mark.parametrize("is_own", [True, False])
def test_the_questions_words_spare_the_other_pages(is_own):
    words = {Sheet(page): prose() for page in range(1, 101)}
    words[Sheet(70)] += line("Door code: 42", 0.77, 0.703)
    question = "What is the door code?"
    world = World(pages=100, sheet=Sheet(70), words=words, is_own=is_own, question=question)
    assert ask(world).reply.text == "42."
    assert [each.sheet.page for each in world.surveyed] == [1, 70, 70]


def test_a_word_in_passing_does_not_hide_the_right_scan():
    words = {Sheet(page): prose() for page in range(1, 6)}
    words[Sheet(2)] += line("our code of conduct", 0.1, 0.9)
    assert ask(World(pages=5, sheet=Sheet(4), words=words)).winner.sheet.page == 4


def test_a_label_leads_past_a_decoy_in_one_window():
    world = World(decoy=(0.1, 0.1, 0.12, 0.11), words={Sheet(): line("Code: 42", 0.78, 0.703)})
    assert ask(world).reply.text == "42." and len(world.surveyed) == 2


def test_patches_of_print_are_tried_when_none_has_the_questions_words(monkeypatch):
    world, sight = World(words={Sheet(): line("lorem ipsum 42", 0.78, 0.703)}), World._sight
    flat = np.full((8, 8), 1 / 64, "f")
    monkeypatch.setattr(World, "_sight", lambda *seen: replace(sight(*seen), chances=flat))
    assert ask(world).reply.text == "42." and len(world.surveyed) == 2


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_print_that_can_be_spelled_settles_the_turn_without_a_tile(turn):
    sheet = Sheet(1, turn)
    world = World((1240, 1754), sheet=sheet, words={sheet: prose()}, seems_upright={0: 90})
    assert ask(world).winner.sheet == sheet and {n.sheet for n in world.surveyed} == {sheet}


def test_a_script_that_passes_for_latin_on_its_head_is_not_turned():
    world = World((1240, 1754), words={Sheet(1, 180): prose()})
    assert ask(world).winner.sheet.turn == 0


def test_a_question_that_points_nowhere_is_not_searched():
    world = World(points=-3)
    choice = ask(world)
    assert (choice.name, choice.plan.answer_detail, len(world.surveyed)) == (
        "original",
        "medium",
        1,
    )


@QUICK
@given(st.integers(1, 20_000), st.integers(1, 20_000), st.integers(0, 99))
def test_windows_lie_on_the_page_and_shrink(width, height, seed):
    chances = np.random.default_rng(seed).dirichlet([0.2] * 64).reshape(8, 8).astype(np.float32)
    found = windows(chances, WHOLE, (width, height))
    assert sum(share for _, share in found) <= 1.001
    for box, _ in found:
        assert shared(box, WHOLE) == pytest.approx(area(box)) and 0 < area(box) < 0.56


@QUICK
@given(PLACE, PLACE, st.sampled_from([90, 180, 270]))
def test_a_turn_can_be_undone(x, y, turn):
    box = (x, y, x + 0.01, y + 0.03)
    assert turned(turned(box, turn), -turn) == pytest.approx(box)
    assert turned((0, 0, 0.5, 0.25), 90) == (0.75, 0, 1, 0.5)


def test_only_the_likeliest_pages_are_drawn():
    drawn, choice = World(pages=60, sheet=Sheet(50)).run(policy.draw(PLAN, "What is the code?"))
    pages = [each.name for each in drawn if each.name.startswith("page")]
    assert len(pages) == 8 and "page-50" in pages and choice.name in [each.name for each in drawn]


def test_views_that_agree_support_each_other():
    drafts = (Reply(text, False, 0.5, length=2) for text in ("$5.00.", "5.00", "500"))
    table = signs([Reading(draft, 0, 0, 0, True) for draft in drafts])
    assert table[:, SIGNS.index("support")].tolist() == [0.25, 0.25, 0]


@pytest.mark.parametrize("start", [[0, 0], [-6, 6]])
def test_the_logistic_fit_recovers_its_weights(start):
    random = np.random.default_rng(0)
    rows = random.normal(size=(5000, 2))
    truths = random.random(5000) < 1 / (1 + np.exp(-rows @ [2, -1]))
    assert fit_logistic(rows, truths, start) == pytest.approx([2, -1], abs=0.15)


@pytest.mark.parametrize(
    ("tokens", "looping"),
    [
        ([9, 8, *[1] * 48], True),
        ([*range(30), *[1, 2, 3] * 16], True),
        ([*range(100, 130)] * 5, True),
        ([*range(100, 130)] * 4, False),
        ([*range(30), *[0] * 20], False),
        ([token for row in range(40) for token in (row, 50, 51, 52)], False),
    ],
)
def test_a_loop_is_told_from_a_table(tokens, looping):
    assert loops(torch.tensor([tokens])).tolist() == [looping]


@pytest.mark.parametrize(
    ("printed", "said", "is_sure"),
    [
        ("9.50", "9:50.", False),
        ("9.50", "950.", False),
        ("9,50", "$9.50.", True),
        ("950", "9.50.", True),
    ],
)
def test_printed_digits_with_other_marks_are_not_sure(printed, said, is_sure):
    world = World(words={Sheet(): line(f"Code {printed}", 0.79, 0.703)}, answer=said)
    assert (ask(world).chance > search.SURE) == is_sure
