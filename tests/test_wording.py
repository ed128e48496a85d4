import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autov_cli.pipeline.wording import is_about_whole_picture, with_instruction, without_instruction


@pytest.mark.parametrize(
    "ending",
    [
        "\nGive a very brief answer.",
        " Answer briefly",
        "\nAnswer the question using a single word or phrase.",
        " Please reply in a few words!",
        " (keep it short)",
        "\nAnswer with the option's letter from the given choices directly.",
    ],
)
def test_an_instruction_is_recognised(ending):
    assert without_instruction(f"What is the total?{ending}") == "What is the total?"
    assert with_instruction(f"What is the total?{ending}", "X") == f"What is the total?{ending}"


@pytest.mark.parametrize(
    "question", ["Give the short name of the shop.", "Which bar is short?", "Be brief."]
)
def test_a_question_is_not_mistaken_for_an_instruction(question):
    assert without_instruction(question) == question


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text(min_size=1))
def test_an_instruction_is_added_once_and_a_question_never_vanishes(question):
    once = with_instruction(question, "Give a very brief answer.")
    assert with_instruction(once, "Give a very brief answer.") == once
    assert without_instruction(question)


@pytest.mark.parametrize(
    ("question", "whole"),
    [
        ("what is unusual?", True),
        ("Describe this", True),
        ("What's in this picture?", True),
        ("what is this", True),
        ("Write a short caption.", True),
        ("What is going on here?", True),
        ("Read all the text.", True),
        ("How does this scene make you feel?", True),
        ("What emotions does it evoke?", True),
        ("What do you think of this room?", True),
        ("What could happen next?", True),
        ("List the objects you can identify.", True),
        ("Name the objects on the left shelf.", False),
        ("What is this receipt's total?", False),
        ('What is written next to "Description"?', False),
        ("Transcribe this page.", True),
        ("Give me a summary of the page.", True),
        ("What is the total of all the items?", False),
        ("What is the total for everything?", False),
        ("What is the date in the summary of charges?", False),
        ("Transcribe the serial number.", False),
        ("What time is the event happening?", False),
        ("Which word is wrong?", False),
        ("What does the sign say?\nA. mood\nB. moon", False),
        ("What is the value of the green bar?", False),
    ],
)
def test_questions_about_the_whole_picture(question, whole):
    assert is_about_whole_picture(question) == whole
