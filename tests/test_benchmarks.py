import io
import json
import random
from typing import get_args

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import run_cli
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from PIL import Image

from autov_cli.cli.evaluate import BenchmarkName
from autov_cli.data.benchmarks import BENCHMARKS, unpack
from autov_cli.data.images import load_image
from autov_cli.data.questions import read_inputs
from autov_cli.errors import FatalError, InputError


def png(seed=0):
    image = Image.frombytes("RGB", (64, 48), random.Random(seed).randbytes(64 * 48 * 3))
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


Q, TEN, CELL = "What is it?", ["cat"] * 10, {"bytes": png(), "path": None}
LETTER = "Answer with the option's letter from the given choices directly."
MMMU = {
    "id": "validation_Art_1",
    "question": Q,
    "options": "['dog', 'cat']",
    "answer": "B",
    "question_type": "multiple-choice",
    "image_1": CELL,
} | {f"image_{number}": None for number in range(2, 8)}
ROW = {"question_id": "7", "question": Q, "image": CELL}
HUB = {
    "mmmu": MMMU,
    "pope": ROW | {"id": "0", "answer": "yes", "category": "random", "image_source": "COCO_1"},
    "vizwiz": ROW | {"answers": TEN, "category": "other"},
    "mmvet": ROW | {"answer": "cat", "capability": "rec", "image_source": "v1_0.png"},
    "textvqa": ROW | {"image_id": "ab", "answers": TEN, "ocr_tokens": ["x"]},
    "llava-wild": ROW | {"gpt_answer": "cat", "caption": "A pet.", "category": "conv"},
    "chartqa": {"type": "human_test", "question": Q, "answer": "14", "image": CELL},
    "docvqa": {"questionId": "7", "question": Q, "image": CELL, "docId": 3, "answers": ["cat"]},
    "vstar": {
        "image": CELL,
        "text": f"{Q}\n(A) dog\n(B) cat\n{LETTER}",
        "category": "direct_attributes",
        "question_id": "0",
        "label": "B",
    },
}
# By file: JSON, JSON lines as a tuple, or an image's bytes.
OFFICIAL = {
    "pope": {
        "coco/coco_pope_random.json": (
            {"question_id": 1, "image": "COCO_val2014_1.jpg", "text": Q, "label": "yes"},
        ),
        "val2014/COCO_val2014_1.jpg": png(),
    },
    "vizwiz": {
        "Annotations/val.json": [
            {"image": "VizWiz_val_0.jpg", "question": Q, "answers": [{"answer": "cat"}] * 10}
        ],
        "val/VizWiz_val_0.jpg": png(),
    },
    "mmvet": {
        "mm-vet.json": {"v1_0": {"imagename": "v1_0.png", "question": Q, "answer": "cat"}},
        "images/v1_0.png": png(),
    },
    "textvqa": {
        "TextVQA_0.5.1_val.json": {
            "data": [{"question_id": 7, "image_id": "ab", "question": Q, "answers": TEN}]
        },
        "train_images/ab.jpg": png(),
    },
    "llava-wild": {
        "questions.jsonl": ({"question_id": 0, "image": "001.jpg", "text": Q, "category": "conv"},),
        "context.jsonl": ({"id": "001", "image": "001.jpg", "caption": "A pet."},),
        "answers_gpt4.jsonl": ({"question_id": 0, "prompt": Q, "text": "cat"},),
        "images/001.jpg": png(),
    },
    "chartqa": {
        "test/test_human.json": [{"imgname": "1.png", "query": Q, "label": "14"}],
        "test/png/1.png": png(),
        "a-train/png/1.png": png(1),
    },
    "docvqa": {
        "val_v1.0_withQT.json": {
            "data": [
                {"questionId": 7, "question": Q, "image": "documents/x.png", "answers": ["cat"]}
            ]
        },
        "spdocvqa_images/x.png": png(),
    },
    "vstar": {
        "direct_attributes/sa_1.json": {"question": Q, "options": ["cat", "dog"], "bbox": [[1]]},
        "direct_attributes/sa_1.jpg": png(),
    },
}
EXPECTED = {  # the metric, the right answer and the source
    "mmmu": ("choice", "cat", "multiple-choice"),
    "pope": ("pope", "yes", "random"),
    "vizwiz": ("vqa", "cat", None),
    "mmvet": ("mmvet", "cat", None),
    "textvqa": ("vqa", "cat", None),
    "llava-wild": ("llava-wild", "cat", "conv"),
    "chartqa": ("relaxed", "14", "human"),
    "docvqa": ("anls", "cat", None),
    "vstar": ("choice", "cat", "direct_attributes"),
}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(content), root / name, row_group_size=10)
        elif isinstance(content, bytes):
            (root / name).write_bytes(content)
        else:
            rows = content if isinstance(content, tuple) else [content]
            (root / name).write_text("\n".join(map(json.dumps, rows)))
    return root


def shard(name, number=0):
    benchmark = BENCHMARKS[name]
    file = benchmark.parquet.replace("*", f"0000{number}-of-00002")
    return f"datasets/lmms-lab-encoder/{benchmark.repository}/{file}"


def load(name, local=None, limit=None):
    images, questions = unpack(name, local, limit)
    return read_inputs(images, None, str(questions)).examples


def check(name, examples):
    (example,) = examples
    gold = example.gold
    right = example.choices["AB".index(gold.answers[0])] if example.choices else gold.answers[0]
    assert (gold.metric, right, gold.source) == EXPECTED[name] and not example.error
    assert example.question.split("\n")[0] == Q and LETTER not in example.prompt
    assert ("Unanswerable" in example.question) == (name == "vizwiz")
    assert len(gold.answers) == (10 if gold.metric == "vqa" else 1)
    assert gold.context == ("A pet." if name == "llava-wild" else None)
    assert example.path.read_bytes() == png() and load_image(example.path).size == (64, 48)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A folder in the hub's place."""
    monkeypatch.setenv("AUTOV_HOME", str(tmp_path / "home"))
    system = DirFileSystem(str(tmp_path / "hub"), LocalFileSystem())
    monkeypatch.setattr("huggingface_hub.HfFileSystem", lambda: system)
    return tmp_path / "hub"


def test_the_option_offers_every_benchmark():
    assert get_args(BenchmarkName) == tuple(BENCHMARKS) == tuple(HUB)


@pytest.mark.parametrize("name", HUB)
def test_parquet_from_the_hub_or_a_folder(name, hub):
    write(hub, {shard(name): [HUB[name]]})
    check(name, load(name))
    check(name, load(name, hub))
    check(name, load(name, (hub / shard(name)).parent))


@pytest.mark.parametrize("name", OFFICIAL)
def test_official_copies(name, tmp_path):
    check(name, load(name, write(tmp_path / "copy", OFFICIAL[name])))


def test_a_limit_fetches_only_its_rows_and_a_rerun_nothing(hub, monkeypatch):
    rows = [HUB["chartqa"] | {"image": {"bytes": png(n), "path": None}} for n in range(100)]
    path = write(hub, {shard("chartqa"): rows}) / shard("chartqa")
    # What the limit does not need is unreadable.
    (hub / shard("chartqa", 1)).write_text("never opened")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 4)
        file.write(bytes(path.stat().st_size // 2))
    assert len(load("chartqa", limit=12)) == 12

    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(DirFileSystem, "glob", offline)
    assert len(load("chartqa", limit=12)) == 12
    with pytest.raises(FatalError, match="local copy"):
        load("chartqa")


def test_pope_ids_stay_apart_and_questions_share_an_image(hub):
    write(hub, {shard("pope"): [HUB["pope"], HUB["pope"] | {"category": "popular"}]})
    first, second = load("pope")
    assert (first.id, second.id) == ("random-7", "popular-7") and first.path == second.path


def test_vstar_options_are_shuffled_the_same_each_time(tmp_path):
    row = {"question": Q, "options": ["right", "b", "c", "d"]}
    root = write(tmp_path / "copy", {f"relative_position/sa_{n}.json": row for n in range(24)})
    examples = load("vstar", root)
    assert {each.gold.answers[0] for each in examples} == set("ABCD")
    assert all(each.choices["ABCD".index(each.gold.answers[0])] == "right" for each in examples)
    assert load("vstar", root, 5) == examples[:5]


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("pope", {"x.txt": b""}, "has no coco_pope"),
        ("pope", {"coco_pope_random.json": ({"text": Q},)}, "not in pope's format"),
        ("mmmu", {"validation-0.parquet": [MMMU | {"image_1": "a.png"}]}, "holds no images"),
    ],
)
def test_a_wrong_copy_is_refused(name, files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(name, write(tmp_path / "copy", files))


def test_rows_with_several_images_fail_and_still_count(hub, tiny_pair, tmp_path):
    free = {"id": "o", "question_type": "open", "options": "[]", "answer": "['1/2', '0.5']"}
    write(hub, {shard("mmmu"): [MMMU, MMMU | {"id": "two", "image_2": CELL}, MMMU | free]})
    gold = load("mmmu")[2].gold
    assert (gold.metric, gold.answers) == ("mmmu-open", ("1/2", "0.5"))
    options = ("--detail", "low", "--pool", "original", "--max-new-tokens", 2, "--json")
    ran = run_cli("eval", "--benchmark", "mmmu", *tiny_pair, *options, "-o", tmp_path / "report")
    assert ran.code == 1 and "several images" in ran.err
    assert ran.rows[0]["overall"][0]["n"] == 3 and ran.rows[0]["overall"][0]["failed"] >= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "either"),
        (("--benchmark", "pope", "-q", "x.jsonl"), "either"),
        (("--benchmark", "mmvet"), "--judge"),
        (("--benchmark", "mmvet", "--judge-model", "m"), "both"),
    ],
)
def test_wrong_calls(options, message, tmp_path):
    ran = run_cli("eval", *options, "-o", tmp_path / "report")
    assert ran.code == 2 and message in ran.err and "Downloading" not in ran.err
