"""Time each feature as a whole process, through the command line and through Python.

python benchmarks/features.py DATA/images DATA/fields-dev.jsonl [--only fields pdf ...]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from measure import AUTOV, OUT, compare
from speed import HERE, Suite

FIELDS = ("total:number", "date:date", "tax:number", "time")
_ASK = """
import json, sys
from autov_cli import AutoV
pairs = [(row["image"], row["question"]) for row in map(json.loads, open(sys.argv[1]))]
for each in AutoV().ask(pairs, brief=True): print(each.answer)
"""
_EXTRACT = """
import sys
from autov_cli import AutoV
for each in AutoV().extract(sys.argv[2:], sys.argv[1].split()): print(each.values)
"""


def fields(suite, count=4):
    """Ratios are to one question asked of the stock model."""
    rows = [row | {"question": "What is the total?"} for row in suite.firsts[-count:]]
    images, stock = [row["image"] for row in rows], plain(suite, rows)
    named = [part for each in FIELDS for part in ("--field", each)]
    contenders = {
        "(a) one question": stock,
        "extract, one field": (*AUTOV, "extract", *images, *named[:2], "-o", OUT),
        "extract, four fields": (*AUTOV, "extract", *images, *named, "-o", OUT),
    }
    compare("fields", count, contenders)


def python(suite, count=2):
    rows = suite.firsts[-count:]
    images, path = [row["image"] for row in rows], suite.write(rows)
    asking = {
        "command": (*AUTOV, "ask", suite.scratch, "-q", path, "--brief", "--json"),
        "Python": (sys.executable, "-c", _ASK, path),
    }
    compare("ask", count, asking)
    extracting = {
        "command": (*AUTOV, "extract", *images, "--field", FIELDS[0]),
        "Python": (sys.executable, "-c", _EXTRACT, FIELDS[0], *images),
    }
    compare("extract", count, extracting)


def commands(suite, count=2):
    given = (suite.scratch, "-q", suite.write(suite.firsts[-count:]), "-o", OUT)
    for name in ("rank", "candidates", "label"):
        compare(name, count, {"autov": (*AUTOV, name, *given)})


def pdf(suite, pages=100):
    """A PDF with its own text, in which one page has the answer."""
    with PdfPages(path := suite.scratch / "long.pdf") as file:
        for page in range(pages):
            figure = Figure((8.27, 11.69))
            lines = [
                f"Item {page}-{n} was delivered in {3 + page * n % 89} boxes." for n in range(40)
            ]
            lines[20] = "Gate code: 7294" if page == pages * 2 // 3 else lines[20]
            figure.text(0.1, 0.9, "\n".join(lines), va="top", linespacing=1.6)
            file.savefig(figure)
    command = (*AUTOV, "ask", path, "What is the gate code?", "--brief", "--json")
    (done,) = compare(f"pdf of {pages} pages", 1, {"autov": command}).values()
    print("it answered", json.loads(done.stdout)["answer"])


def long_reply(suite):
    ask = (*AUTOV, "ask", suite.firsts[-1]["image"], "Describe this image in detail.")
    lengths = {f"up to {n} tokens": (*ask, "--max-new-tokens", n) for n in (8, 256)}
    for done in compare("long reply", 1, lengths).values():
        print(len(done.stdout.split()), "words")


def plain(suite, rows):
    baseline = (sys.executable, HERE / "baselines.py", "plain")
    return (*baseline, suite.model, suite.write(rows), OUT, "auto")


def main():
    cases = {each.__name__: each for each in (fields, pdf, long_reply, python, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("questions", help="rows with answers, on receipts")
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        suite = Suite(options, Path(scratch))
        for name in options.only:
            cases[name](suite)


if __name__ == "__main__":
    main()
