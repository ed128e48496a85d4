"""The search through each command, on a tiny model."""

import csv
import json

import pytest
import tiny
import torch
from conftest import run_cli, saved_rows
from PIL import Image

from autov_cli import AutoV
from autov_cli.vlm.backend import Prompt
from autov_cli.vlm.choices import openings
from autov_cli.vlm.hardware import Hardware
from autov_cli.vlm.load import load_backend

FP32 = Hardware(torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def _short_replies(monkeypatch):
    """A tiny model never stops by itself."""
    monkeypatch.setattr("autov_cli.pipeline.looking.DRAFT_TOKENS", 2)
    monkeypatch.setattr("autov_cli.pipeline.plan._FIELD_TOKENS", 2)


@pytest.fixture
def pair(model, searcher):
    return "--model", model, "--ranker", searcher


@pytest.fixture(scope="module")
def files(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    first, *rest = (Image.open(data.images / f"{n}.png").resize((700, 900)) for n in range(3))
    first.save(folder / "one.png")
    for name in ("three.pdf", "three.tif"):
        first.save(folder / name, save_all=True, append_images=[each.copy() for each in rest])
    return folder


def test_pages_can_be_chosen_or_taken_one_by_one(files, pair):
    call = ("ask", files, "What?", *pair, "--max-new-tokens", 2, "--json")
    rows = run_cli(*call, "--each-page", "--pages", "2-3").rows
    assert [(row["id"], row["page"]) for row in rows[1:]] == [
        (f"three.{kind}#{page}", page) for kind in ("pdf", "tif") for page in (2, 3)
    ]
    assert "has no page 2" in rows[0]["error"]


def test_other_pages_redo_a_row(files, pair, tmp_path):
    call = ("rank", files / "three.pdf", "What?", *pair, "-o", tmp_path, "--json")
    assert [run_cli(*call, "--pages", n).ok().rows[0]["page"] for n in (2, 3)] == [2, 3]


def test_a_ranker_without_a_search_still_reads_every_page(files, tiny_pair):
    call = ("ask", files / "three.tif", "What?", *tiny_pair, "--max-new-tokens", 2, "--json")
    every, one = (run_cli(*call, *more).ok().rows[0] for more in ((), ("--pages", 1)))
    assert every["image_tokens"] > one["image_tokens"] and every["check"]


def test_candidates_are_the_places_of_the_search(files, pair, tmp_path):
    question = (files / "one.png", "What colour is the square?", *pair, "--json")
    (drawn,) = run_cli("candidates", *question, "-o", tmp_path).ok().rows
    (ranked,) = run_cli("rank", *question).ok().rows
    assert (
        list(drawn["boxes"])[: len(ranked["scores"])] == list(ranked["scores"])
        and ranked["box"] == drawn["boxes"][ranked["best"]]
    )
    assert drawn["files"] == [f"{name}.png" for name in (*drawn["boxes"], "sheet")]


def test_a_batch_changes_no_search(files, pair, monkeypatch):
    monkeypatch.setattr(Hardware, "choose", lambda _: FP32)
    call = ("ask", files, "What colour?", *pair, "--exact", "--max-new-tokens", 3, "--json")
    alone, together = (run_cli(*call, "--batch-size", n).ok().rows for n in (1, 16))
    for one, many in zip(alone, together, strict=True):
        assert [one[k] for k in ("answer", "page", "turn", "box")] == [
            many[k] for k in ("answer", "page", "turn", "box")
        ]


def _watched(backend, picture):
    views = backend.encode([(picture, "low"), (picture.rotate(90), "low")])
    questions = ["What colour is the square on the left?", "Why?"]
    prompts = [Prompt(tuple(views[:n]), f"{q}\nBe brief.") for n, q in enumerate(questions, 1)]
    return prompts, questions


@torch.inference_mode()
def test_both_backends_see_and_weigh_alike(model, data):
    found = []
    for exact in (False, True):
        backend = load_backend(model, FP32, exact)
        prompts, questions = _watched(backend, Image.open(data.image))
        gazes = [vars(each) for each in backend.watch(prompts, questions)]
        found.append((gazes, backend.weigh(prompts, ["red", "red wine", "blue"])))
        assert all(r.text.isdigit() or not r.text for r in backend.generate(prompts, 4, r"\d+"))
    torch.testing.assert_close(*found, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_labels_a_search(family, search_labels, tiny_model, tmp_path):
    rows = (search_labels.parent, "-q", search_labels.parent / "q.jsonl", "--limit", 1)
    run_cli("label", *rows, "--model", tiny_model(family), "--detail", "auto", "-o", tmp_path).ok()
    assert any(look["box"] for look in saved_rows(tmp_path)[0]["looks"])


def test_a_long_choice_is_weighed_by_the_token_that_tells_it_apart(model):
    chat = load_backend(model, FP32).chat
    short, long = openings(chat, ["no", "yes, and for many reasons at that"])
    assert max(map(len, long)) == max(map(len, short)) <= 2


@pytest.mark.parametrize("other", [None, *tiny.OTHERS])
def test_choices_have_probabilities(other, data, pair, tiny_model):
    options = (*pair, *(("--model", tiny_model(other), "--transfer") if other else ()))
    (row,) = (
        run_cli("ask", data.image, "Which?", *options, "--choices", "red, dark blue", "--json")
        .ok()
        .rows
    )
    weights = row["probabilities"]
    assert list(weights) == ["red", "dark blue"] and sum(weights.values()) == pytest.approx(1)
    assert row["answer"] == max(weights, key=weights.get)


def test_one_unsure_answer_says_so(data, pair):
    ran = run_cli("ask", data.image, "What?", *pair, "--max-new-tokens", 2).ok()
    assert "Check this answer" in ran.err and "Check" not in ran.out


def test_extract_writes_a_table_and_a_review(files, pair, model, searcher, tmp_path):
    fields = ("size:number", "shade:red|blue")
    call = ("extract", files, "-f", fields[0], "-f", fields[1], *pair)
    run_cli(*call, "-o", tmp_path).ok()
    rows, table = saved_rows(tmp_path), (tmp_path / "table.csv").read_text("utf-8-sig")
    assert [line["image"] for line in csv.DictReader(table.splitlines())] == [r["id"] for r in rows]
    assert run_cli(*call, "--limit", 1).ok().out.splitlines() == table.splitlines()[:2]
    review = (tmp_path / "review.html").read_text()
    assert all(name in review and (tmp_path / name).is_file() for name in rows[0]["files"])
    assert "3 kept" in run_cli(*call, "-o", tmp_path).ok().err
    assert (
        AutoV(model, ranker=searcher).extract(files / "one.png", fields).values == rows[0]["values"]
    )


def test_extract_replaces_no_strangers_table(files, pair, tmp_path):
    (tmp_path / "table.csv").write_text("mine")
    assert run_cli("extract", files, "-f", "a", *pair, "-o", tmp_path).code == 2
    assert (tmp_path / "table.csv").read_text() == "mine"


def test_eval_reports_the_search_and_fields_and_reuses_the_stock(data, pair, tmp_path):
    rows = [*data.rows[:2], data.rows[2] | {"field": "tip", "type": "number", "answers": []}]
    text = "".join(f"{json.dumps(row)}\n" for row in rows)
    call = (
        "eval",
        data.images,
        "-q",
        "-",
        *pair,
        "--detail",
        "auto",
        "--max-new-tokens",
        2,
        "--json",
    )
    (report,) = run_cli(*call, "-o", tmp_path / "a", stdin=text).ok().rows
    assert {"stock", "auto", "auto surest draft"} <= {
        line["strategy"] for line in report["overall"]
    }
    assert report["metrics"] == ["contains", "exact value"] and report["unflagged"][0]["n"] == 3
    assert report["by_field"]["all absent"][0]["score"] == 0  # the stock model always answers
    again = run_cli(*call, "-o", tmp_path / "b", "--stock", tmp_path / "a", stdin=text).ok()
    assert "0 done, 3 kept" in again.err
    other = run_cli(
        *call, "--no-brief", "-o", tmp_path / "c", "--stock", tmp_path / "a", stdin=text
    )
    assert other.code == 2 and "other settings" in other.err


def test_search_labels_alone_build_on_the_zoos_ranker(
    search_labels, searcher, tmp_path, monkeypatch
):
    monkeypatch.setenv("AUTOV_HOME", str(tmp_path / "home"))
    call = ("train", search_labels, "-o", tmp_path / "out", "--epochs", 1, "--hidden", 8, "--json")
    assert "no ranker" in run_cli(*call).err
    run_cli("zoo", "add", searcher, "--name", "mine").ok()
    (card,) = run_cli(*call).ok().rows
    old = json.loads((searcher / "card.json").read_text())
    assert card["search"]["continued"]
    assert set(old["training"]["images"].split()) <= set(card["training"]["images"].split())
    assert (tmp_path / "out/head.onnx").read_bytes() == (searcher / "head.onnx").read_bytes()


def test_a_finders_attention_never_places_another_models_zoom(
    files, searcher, tiny_model, tmp_path
):
    other = ("--model", tiny_model("llava"), "--ranker", searcher, "--transfer", "--json")
    call = (
        "rank",
        files / "three.tif",
        "What?",
        *other,
        "--candidate",
        "zoom-tight",
        "--detail",
        "medium",
    )
    (searched,) = run_cli(*call).ok().rows
    assert searched["box"] == run_cli(*call, "--pages", searched["page"]).ok().rows[0]["box"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (("--detail", "auto", "--no-brief"), "--no-brief"),
        (("--ranker", "smolvlm-256m"), "--ranker"),
    ],
)
def test_label_refuses_an_option_that_it_would_ignore(
    options, named, search_labels, model, tmp_path
):
    rows = (search_labels.parent, "-q", search_labels.parent / "q.jsonl", "--model", model)
    done = run_cli("label", *rows, *options, "-o", tmp_path)
    assert done.code == 2 and named in done.err
