"""The reader of print, with its shipped weights, and what is made of its words."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from world import line

from autov_cli.candidates.draw import levelled
from autov_cli.candidates.windows import area, shared
from autov_cli.reader.evidence import evidence
from autov_cli.reader.labels import find_labels
from autov_cli.reader.layout import PackedPrint, Print, in_fractions
from autov_cli.reader.spelling import Reader
from autov_cli.types import WHOLE
from autov_cli.zoo.entries import shipped_folder

QUICK = settings(max_examples=60, derandomize=True, deadline=None)
RECEIPT = (
    "Corner Shop",
    "Sub total    9.00",
    "Sales tax    0.72",
    "Total    9.72",
    "Cash    19.72",
)


@pytest.fixture(scope="module")
def reader():
    return Reader(shipped_folder() / "reader")


def drawn(size=(900, 500), at=(60, 200), points=24, ink="black", paper="white"):
    image, font = Image.new("RGB", size, paper), ImageFont.load_default(points)
    ImageDraw.Draw(image).text(at, "Harbour Total: 746.90", ink, font)
    return image


def page(*rows):
    words = [
        n for row, text in enumerate(rows) for n in line(text, 0.1, 0.1 + row / 50, 0.01, 0.01)
    ]
    return Print(words, (1000, 1000))


def best_label(question, printed):
    (labels,) = find_labels(question, [printed])
    best = max(labels, key=lambda each: each.chance)
    return [printed.terms[index].text for index in best.span], best


@pytest.mark.parametrize(
    "image",
    [
        drawn(),
        drawn(points=14),
        drawn((2000, 700), points=120),
        drawn(ink="white", paper="navy"),
        drawn(ink="gray", paper="silver"),
        drawn().rotate(6, Image.Resampling.BICUBIC, fillcolor="white"),
        drawn((1600, 1000), (700, 755)),  # where four of the network's pieces meet
    ],
)
def test_print_is_spelled(reader, image):
    assert [word for word, _ in reader(image) if len(word) > 3] == ["harbour", "total:", "746.90"]


def test_a_word_is_placed(reader):
    (_, box), *_ = reader(drawn())
    left, top, right, bottom = ImageFont.load_default(24).getbbox("Harbour")
    wanted = 60 + left, 200 + top, 60 + right, 200 + bottom
    assert np.multiply(box, (900, 500) * 2) == pytest.approx(wanted, abs=6)


@pytest.mark.parametrize("turn", [90, 180, 270])
def test_turned_print_is_not_spelled(reader, turn):
    image = drawn().rotate(turn, expand=True)
    assert Print(reader(image), image.size).letters < 8


@pytest.mark.parametrize("size", [(1, 1), (3, 2000), (2000, 3), (17, 769)])
def test_noise_of_any_shape_has_no_words(reader, size):
    noise = np.random.default_rng(0).integers(0, 256, size[::-1], np.uint8)
    assert Print(reader(Image.fromarray(noise)), size).letters == 0


@pytest.mark.parametrize(
    ("question", "rows", "wanted"),
    [
        ("What is the total?", RECEIPT, (["total"], 3)),
        ("What is the subtotal?", RECEIPT, (["sub", "total"], 1)),
        ("Wie hoch ist die Gebühr?", ("Die Bank", "GEBUHR: 4,00"), (["gebuhr"], 1)),
        ("What is the due date?", ("Date: 1.2.24", "Due dale: 1.3.24"), (["due", "dale"], 1)),
        ('What stands under "To" on this form?', ("Form 12", "To: Ann"), (["to"], 1)),
        ("发票号码是多少", ("购买方", "发票号码 5821"), ([*"发票号码"], 1)),
        ("Каков итог?", ("Чек 7", "Итог: 120"), (["итог"], 1)),
    ],
)
def test_the_label_that_is_meant_is_the_likeliest(question, rows, wanted):
    words, label = best_label(question, page(*rows))
    assert (words, round((label.box[1] - 100) / 20)) == wanted


def test_a_reply_is_told_by_the_label_that_it_stands_by():
    printed = page(*RECEIPT)
    (labels,) = find_labels("What is the tax?", [printed])
    right, other, invented, part = (
        evidence(reply, printed, WHOLE, labels) for reply in ("$0.72.", "19.72", "5.10", "72")
    )
    assert right.printed and right.labelled > 0.2 and not right.claimed
    assert other.printed and other.claimed and not other.labelled
    assert not invented.nearly_printed and not part.printed


@pytest.mark.parametrize("degrees", [-5, -3, 0, 3, 5])
def test_a_tilted_row_keeps_its_value_and_is_shown_level(reader, degrees):
    image, font = Image.new("RGB", (700, 400), "white"), ImageFont.load_default(20)
    rows = ("Rye bread large", "Oat milk plain", "Green tea loose", "Total", "Cash paid now")
    for row, text in enumerate(rows):
        ImageDraw.Draw(image).text((100, 120 + 28 * row), text, "black", font)
        ImageDraw.Draw(image).text((550, 120 + 28 * row), f"{row + 2}4.50", "black", font)
    image = image.rotate(degrees, Image.Resampling.BICUBIC, fillcolor="white")
    printed = Print(reader(image), image.size)
    (labels,) = find_labels("What is the total?", [printed])
    found = [evidence(f"{row + 2}4.50", printed, WHOLE, labels).labelled > 0 for row in range(5)]
    assert found == [False, False, False, True, False]
    level = levelled(image, printed.tilt_near(labels[0].box))
    assert Print(reader(level), level.size).tilt_near(labels[0].box) == 0


@pytest.mark.parametrize(
    ("text", "is_there"),
    [("科技", True), ("01/03/2024", True), ("$12.50", True), ("1,250", False), ("2.50", False)],
)
def test_a_value_is_printed_only_with_the_same_groups_of_digits(text, is_there):
    assert page("北京科技有限公司", "01/03/2024-31/03/2024", "Sum 12.50").has(text) == is_there


@pytest.mark.parametrize("words", [[], [("", (0, 0, 0.5, 0.1))], line("a b", 0.1, 0.2)])
def test_packed_print_loses_nothing(words):
    assert PackedPrint.of(words, (9, 9), False).unpacked().words == words


def test_print_outside_the_window_is_no_evidence():
    assert not evidence("0.72", page(*RECEIPT), (0, 0.5, 1, 1), []).printed


@QUICK
@given(st.text(max_size=30), st.lists(st.text(max_size=20), max_size=5), st.floats(0, 0.7))
def test_any_text_gives_windows_on_the_page_that_show_their_labels(question, rows, left):
    rows = [*rows, question]
    words = [n for row, text in enumerate(rows) for n in line(text, left, row / 7, 0.01, 0.01)]
    printed = Print(words, (1000, 700))
    (labels,) = find_labels(question, [printed])
    assert sum(each.chance for each in labels) < 1
    assert all(0 <= each <= 1 for each in evidence(question, printed, WHOLE, labels))
    for label in labels:
        window, box = label.window(printed.size), in_fractions(label.box, printed.size)
        assert shared(window, WHOLE) == pytest.approx(area(window))
        assert shared(window, box) == pytest.approx(area(box))
