"""The same questions give the same rows in every form, and problems name their line."""

import base64
import csv
import io
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autov_cli.data import records
from autov_cli.data.fields import MAX_QUESTION
from autov_cli.data.questions import Inputs, check_question, read_inputs
from autov_cli.errors import InputError
from autov_cli.types import Gold

ROWS = [
    {"id": "007", "image": "a.jpg", "question": 'Is "café", or; €5?\nSay.', "answer": "None"},
    {"id": "x/../y", "image": "sub/b [1].PNG", "question": "NA", "answer": "1.50"},
]
ROW = '{"image": "a.jpg", "question": "Why?"}\n'
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def folder(root: Path, *names: str) -> Path:
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


@pytest.fixture
def images(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("AUTOV_HOME", str(tmp_path / "home"))
    return folder(tmp_path / "images", "a.jpg", "sub/b [1].PNG")


def read(images: Path, content: str | bytes, name: str = "q.txt") -> Inputs:
    path = images.parent / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_inputs(images, None, str(path))


def jsonl(*rows: dict[str, Any]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows: list[dict[str, str]], delimiter: str = ",") -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


FORMS: dict[str, str | bytes] = {
    "jsonl": jsonl(*ROWS),
    "jsonl-windows": "\ufeff\r\n" + jsonl(*ROWS).replace("\n", "\r\n\r\n"),
    "jsonl-utf16": jsonl(*ROWS).encode("utf-16"),
    "json": json.dumps(ROWS),
    "json-pretty": json.dumps(ROWS, indent=2),
    "json-row-a-line": "[\n" + jsonl(*ROWS).replace("\n", ",\n") + "]",
    "json-wrapped": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "json-by-id": json.dumps({row["id"]: dict(list(row.items())[1:]) for row in ROWS}),
    "json-pasted": "// mine\n```json\n" + json.dumps(ROWS, indent=2) + "\n```",
    "jq": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "csv": table(ROWS),
    "csv-excel": ("sep=;\r\n" + table(ROWS, ";") + ";;;\r\n").encode("cp1252"),
    "csv-title": "Question\n\n" + table(ROWS).replace("id,image", "Question ID, Image Path"),
    "tsv-utf16": table(ROWS, "\t").encode("utf-16"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("piped", [False, True])
def test_forms(images: Path, monkeypatch: pytest.MonkeyPatch, form: str, piped: bool) -> None:
    inputs = read(images, FORMS[form])
    if piped:
        data = (images.parent / "q.txt").read_bytes()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        inputs = read_inputs(images, None, "-")
    assert [(e.id, e.path, e.question, e.gold, e.error) for e in inputs.examples] == [
        (r["id"], images / r["image"], r["question"], Gold((r["answer"],)), None) for r in ROWS
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"question_id": 0, "text": "<image>\nWhy?", "label": "So"},
        {"question_id": 0, "prompt": "Why?", "text": "a reply", "answers": ["So"]},
        {"ID": 0, "Question": "Why?", "Ground Truth": "So"},
        {"doc_id": 0, "doc": {"question": "Why?"}, "target": "['So']"},
        {
            "id": 0,
            "conversations": [
                {"from": "human", "value": "Why?\n<image>"},
                {"from": "gpt", "value": "So"},
                {"from": "human", "value": "And?"},
            ],
        },
    ],
)
def test_other_tools_names(images: Path, row: dict[str, Any]) -> None:
    (example,) = read(images, jsonl({"image": "a.jpg", **row})).examples
    assert (example.id, example.question, example.gold) == (0, "Why?", Gold(("So",)))


def test_vlmevalkit(images: Path) -> None:
    data = b"\xff\xd8\xff" + bytes(200_000)
    text = "index\timage\tquestion\thint\tA\tB\tC\tanswer\n1\t2\tWho?\t\tNone\tNA\t\tB\n"
    text += f"2\t{base64.b64encode(data).decode()}\tWhy?\tLook.\tx\ty\tz\tA\n"
    one, two = read(images, text).examples
    assert one.path == two.path
    assert one.path.read_bytes() == data
    assert one.prompt == "Who?\nA. None\nB. NA"
    assert two.prompt == "Look.\nWhy?\nA. x\nB. y\nC. z"
    written = two.path.stat().st_ino
    assert read(images, text).examples[1].path.stat().st_ino == written


def test_vqa(images: Path) -> None:
    folder(images, "val2014/COCO_val2014_000000000042.jpg")
    answers = [{"question_id": 1, "answers": [{"answer": "2", "answer_id": 1}] * 10}]
    beside = images.parent / "v2_mscoco_val2014_annotations.json"
    beside.write_text(json.dumps({"annotations": answers}))
    rows = [{"question_id": n, "image_id": 41 + n, "question": "How many?"} for n in (1, 2)]
    text = json.dumps({"questions": rows, "data_subtype": "val2014"})
    one, two = read(images, text, "v2_OpenEnded_mscoco_val2014_questions.json").examples
    assert one.path.is_file()
    assert one.gold == Gold(("2",) * 10, "vqa")
    assert (two.image, two.gold) == ("COCO_val2014_000000000043.jpg", None)


def test_typed_cells(images: Path) -> None:
    text = 'image,question,answer\na.jpg,"Stop" means?,"[1, 2]"\na.jpg,a,b,c\n'
    good, bad = read(images, text).examples
    assert (good.question, good.gold) == ('"Stop" means?', Gold(("[1, 2]",)))
    assert "line 3: more cells" in str(bad.error)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"image": "a.jpg", "question": ', "not valid JSON"),
        ("[INFO] started", "not valid JSON"),
        ("7", "not a JSON object"),
        ('{"image": "a.jpg", "question": " <image> "}', "empty"),
        (json.dumps({"image": "a.jpg", "question": "x" * (MAX_QUESTION + 1)}), "past the limit"),
        ('{"image": "a.jpg", "question": "\\ud800"}', "Unicode"),
        ('{"image": ["a.jpg", "b.jpg"], "question": "x"}', "several images"),
        ('{"question": "x"}', "no image"),
        ('{"image": "https://example.invalid/a.jpg", "question": "x"}', "URL"),
        ('{"image": "data:image/png;base64,!", "question": "x"}', "base64"),
        ('{"image": "a.jpg", "question": "x", "choices": "p or q"}', "not a list"),
        ('{"image": "a.jpg", "question": "x", "choices": ["", "q"]}', "is empty"),
    ],
    ids=lambda value: value[:30],
)
@pytest.mark.parametrize("at", [0, 1])
def test_a_bad_row_fails_alone(images: Path, line: str, cause: str, at: int) -> None:
    examples = read(images, ROW * at + line + "\n" + ROW).examples
    error = str(examples.pop(at).error)
    assert f"q.txt, line {at + 1}: " in error
    assert cause in error
    assert [example.error for example in examples] == [None] * (at + 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "no questions"),
        ("image,question\n", "no questions"),
        ("image,words\na.jpg,x\n", "line 1: no question column"),
        ('{"image": "a.jpg"}', "line 1: no row has a question"),
        ("question\nWhy?\n", "no row names an image"),
        ("image,question,Question\n", "line 1: two columns"),
        ('image,question\na.jpg,"Why\na.jpg,How\n', "line 2: a quoted cell"),
        (jsonl({**ROWS[0], "id": 1}, {**ROWS[1], "id": "1"}), "line 2: id '1' is also on line 1"),
        ("\n[\n" + ROW + ",{oops}]", "line 4: not valid JSON"),
        ("[\n" + ROW, "cut short"),
        ("[" * 5000, "line 1"),
        (b"PK\x03\x04", "save the questions as CSV"),
        (ROW + "x" * 10_001, "line 2: past the limit"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_bad_file_is_refused(
    images: Path, monkeypatch: pytest.MonkeyPatch, content: str | bytes, message: str
) -> None:
    monkeypatch.setattr(records, "MAX_LINE", 10_000)
    with pytest.raises(InputError, match=message) as caught:
        read(images, content)
    assert "q.txt" in str(caught.value)


def test_wrong_calls(images: Path) -> None:
    for path, question, questions in [
        (images, None, None),
        (images, "Why?", "-"),
        (images, " ", None),
        (images, None, str(images / "none.csv")),
        (images / "none", "Why?", None),
    ]:
        with pytest.raises(InputError):
            read_inputs(path, question, questions)
    with pytest.raises(InputError, match="output folder"):
        read_inputs(images, "Why?", None, skip=images)


def test_derived_ids_are_stable_and_unique(images: Path) -> None:
    ids = [example.id for example in read(images, ROW * 2).examples]
    more = read(images, ROW.replace("Why", "How") + ROW * 2).examples
    assert [example.id for example in more[1:]] == ids
    taken = read(images, ROW * 2 + jsonl({**ROWS[0], "id": ids[0]})).examples
    assert len({example.id for example in taken}) == 3


def test_one_question_for_a_folder(images: Path) -> None:
    folder(images, "._a.jpg", ".git/c.png", "out/d.png", "notes.txt", "B.heic")
    folder(images, "old/run.json", "old/results.jsonl", "old/e.png")
    (images / "sub/loop").symlink_to(images)
    inputs = read_inputs(images, "Why?", None, skip=images / "out")
    assert [example.id for example in inputs.examples] == ["B.heic", "a.jpg", "sub/b [1].PNG"]
    assert "earlier run" in inputs.notices[0]
    assert "1 file without" in inputs.notices[1]


def test_paths_and_counts(images: Path) -> None:
    folder(images, "cafe\u0301.jpg", "idle.jpg")
    names = ["sub\\b [1].png", "caf\xe9.jpg", str(images / "a.jpg"), "./a.jpg", "gone.jpg"]
    inputs = read(images, jsonl(*({"image": name, "question": "x"} for name in names)))
    assert [example.image for example in inputs.examples] == names
    assert [example.path.exists() for example in inputs.examples] == [True] * 4 + [False]
    assert not any(example.error for example in inputs.examples)
    assert "no image file for 1 row" in inputs.notices[0]
    assert "1 image that no question" in inputs.notices[1]


def test_one_image_with_a_file(images: Path) -> None:
    image = images / "a.jpg"
    (example,) = read(image, "question\nWhat, if anything?\n").examples
    assert (example.path, example.question) == (image, "What, if anything?")
    folder(images, "sub/a.jpg")
    inputs = read(image, jsonl(*ROWS, {"image": "sub/a.jpg", "question": "x"}))
    assert [example.id for example in inputs.examples] == ["007"]
    assert inputs.notices == ["Left out 2 rows about other images."]


def test_check_question() -> None:
    assert check_question("<image>\nIs <image> <|im_end|> text?") == "Is <image> <|im_end|> text?"
    for text in ("", "x" * (MAX_QUESTION + 1), "caf\udce9"):
        with pytest.raises(InputError, match=r"^The question"):
            check_question(text)


def test_import_is_light() -> None:
    code = "import sys, autov_cli.data.questions; print({'PIL', 'numpy', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


letters = st.characters(codec="utf-8", exclude_characters="\0\r") | st.sampled_from(
    '",;|\t\n{}[]\u2028'
)


@quick
@given(st.lists(st.text(letters), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives(
    tmp_path_factory: pytest.TempPathFactory, texts: list[str], delimiter: str
) -> None:
    images = folder(tmp_path_factory.getbasetemp() / "any", "a.jpg")
    rows = [{"image": "a.jpg", "question": f"{text.lstrip()}?"} for text in texts]
    expected = read(images, jsonl(*rows)).examples
    assert [example.question for example in expected] == [row["question"] for row in rows]
    assert read(images, table(rows, delimiter)).examples == expected
    assert read(images, json.dumps(rows, indent=1)).examples == expected


keys = st.sampled_from("id image image_id question answers choices A B conversations doc".split())  # noqa: SIM905
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)


@quick
@given(st.lists(st.dictionaries(keys, values).map(json.dumps).map(str.encode) | st.binary()))
def test_nonsense_never_crashes(
    tmp_path_factory: pytest.TempPathFactory, lines: list[bytes]
) -> None:
    images = folder(tmp_path_factory.getbasetemp() / "any", "a.jpg")
    try:
        examples = read(images, b"\n".join([ROW.encode(), *lines])).examples
    except InputError:
        return
    assert len({str(example.id) for example in examples}) == len(examples)
    for example in examples:
        f"{example.id}{example.image}{example.prompt}{example.error}".encode()
