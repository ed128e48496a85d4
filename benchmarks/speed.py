"""Time autov beside its baselines, as whole processes, and print ratios and peak memory.

python benchmarks/speed.py DATA/images DATA/test.jsonl [--gguf FOLDER] [--only ask-40 ...]
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from measure import AUTOV, OUT, STOCK_VIEW, compare, run
from PIL import Image, ImageChops

from autov_cli.data.questions import read_inputs
from autov_cli.zoo.models import find_model

HERE = Path(__file__).parent
TILE_GFLOP, TOKEN_GFLOP = 213, 0.63  # SmolVLM-500M's tower and decoder
PEAK = """
import time, torch
from autov_cli.vlm.hardware import Hardware
from autov_cli.vlm.fast.kernels import Linear
dtype = Hardware.choose("cpu").dtype
layer, x, best = Linear(torch.randn(3072, 768).to(dtype)), torch.randn(1024, 768).to(dtype), 1
for _ in range(100):
    start = time.perf_counter(); layer(x); best = min(best, time.perf_counter() - start)
print(2 * 1024 * 768 * 3072 / best / 1e9)
"""


class Suite:
    def __init__(self, options, scratch):
        self.options, self.scratch = options, scratch
        self.model = find_model("smolvlm-500m").fetch()
        self.by_image = {}
        for each in read_inputs(options.images, None, options.questions).examples:
            row = {"id": each.id, "image": str(each.path.resolve()), "question": each.prompt}
            self.by_image.setdefault(each.path, []).append(
                row | {"answers": each.gold.answers if each.gold else []}
            )
        self.firsts = [rows[0] for rows in self.by_image.values()]

    def cases(self):
        """Name -> (command, rows, whether the slow baselines take part, rounds)."""
        many = [row for rows in self.by_image.values() if len(rows) >= 3 for row in rows[:3]][:9]
        cases = {}
        for command in ("ask", "rank", "label", "candidates"):
            cases[f"{command}-1"] = (
                command,
                lambda: self.firsts[:1],
                True,
                3 if command == "ask" else 1,
            )
            cases[f"{command}-12"] = command, lambda: self.firsts[:12], True, 1
            count = 40 if command == "ask" else 20
            cases[f"{command}-{count}"] = command, lambda n=count: self.firsts[:n], True, 1
            cases[f"{command}-200"] = command, lambda: self.firsts[:200], False, 1
            cases[f"{command}-12mp"] = command, self.photos, True, 1
            cases[f"{command}-repeated"] = command, lambda: many, True, 1
        return cases

    def time(self, name, command, make_rows, slow, rounds):
        rows = make_rows()
        path = self.write(rows)
        device = self.options.device
        ours = (*AUTOV, command, self.scratch, "-q", path, "--device", device)
        theirs = (sys.executable, HERE / "baselines.py")
        given = (self.model, path, OUT, device)
        if command != "ask":
            contenders = {"(b) straightforward": (*theirs, command, *given)} if slow else {}
            contenders["autov"] = (*ours, "--detail", "low", "-o", OUT)
        else:
            ours = (*ours, "--brief", "--json")
            contenders = {"(a) transformers": (*theirs, "plain", *given)} if slow else {}
            if slow:
                contenders["autov, stock tiling"] = (*ours, *STOCK_VIEW)
            contenders["autov, default"] = ours
        runs = compare(name, len(rows), contenders, rounds * self.options.rounds)
        if name == "ask-40" and device == "cpu":
            self.share_of_peak(runs["autov, stock tiling"])

    def llama(self):
        """On four images only, as it is slow."""
        path = self.write(self.firsts[:4])
        theirs = (sys.executable, HERE / "baselines.py", "llama", self.options.gguf, path, OUT)
        ours = (*AUTOV, "ask", self.scratch, "-q", path, "--brief", *STOCK_VIEW, "--device", "cpu")
        compare("llama", 4, {"(c) llama.cpp": theirs, "autov, stock tiling": ours})

    def train(self, count=2000):
        """Copies of a few real labels stand for many: the time does not depend on their values."""
        few, labels = self.scratch / "few", self.scratch / "labels"
        run((*AUTOV, "label", self.scratch, "-q", self.write(self.firsts[:5]), "-o", few))
        labels.mkdir()
        shutil.copy(few / "run.json", labels)
        rows = [json.loads(line) for line in (few / "results.jsonl").read_text().splitlines()]
        with (labels / "results.jsonl").open("w") as results:
            for index in range(count):
                row = rows[index % len(rows)]
                shutil.copy(few / row["files"][0], labels / str(index))
                losses = {name: loss * (1 + index / count) for name, loss in row["losses"].items()}
                fingerprint = row["fingerprint"] | {"image": str(index)}
                copy = {"id": index, "files": [str(index)], "fingerprint": fingerprint}
                print(json.dumps(row | copy | {"losses": losses}), file=results)
        command = (*AUTOV, "train", labels, "-o", OUT, "--epochs", 40, "--patience", 0)
        compare("train", count, {"autov, 40 epochs": (*command, "--device", self.options.device)})

    def photos(self):
        """Four images enlarged to 12 megapixels, with noise so that they weigh as photos do."""
        rows = []
        for index, row in enumerate(self.firsts[20:24]):
            path = self.scratch / f"photo-{index}.jpg"
            if not path.exists():
                large = Image.open(row["image"]).convert("RGB").resize((4000, 3000))
                noise = Image.effect_noise(large.size, 6).convert("RGB")
                ImageChops.add(large, noise, offset=-128).save(path, quality=92)
            rows.append(row | {"image": str(path)})
        return rows

    def write(self, rows):
        path = self.scratch / "rows.jsonl"
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return path

    @staticmethod
    def share_of_peak(done):
        tokens = sum(json.loads(line)["image_tokens"] for line in done.stdout.splitlines())
        rate = tokens * (TILE_GFLOP / 64 + TOKEN_GFLOP) / done.seconds
        peak = float(run((sys.executable, "-c", PEAK)).stdout)
        print(f"stock tiling: {rate:.0f} G operations/s; the floating-point peak is {peak:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("questions", help="rows with answers, on 200 images or more")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="such as ask-40, train or llama")
    parser.add_argument("--gguf", help="a folder with llama.cpp's model.gguf and mmproj.gguf")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=1, help="repeat each case, and take medians")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        suite = Suite(options, Path(scratch))
        # Untimed: it builds what is built once, and brings the weights into the page cache.
        first = suite.firsts[0]
        run(
            (
                *AUTOV,
                "ask",
                first["image"],
                first["question"],
                "--detail",
                "low",
                "--brief",
                "--candidate",
                "original",
            )
        )
        cases = suite.cases()
        for name in options.only or [*cases, "train", *["llama"] * bool(options.gguf)]:
            suite.time(name, *cases[name]) if name in cases else getattr(suite, name)()


if __name__ == "__main__":
    main()
