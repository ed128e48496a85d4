"""Train the reader's two networks on drawn print. Each takes one core.

python benchmarks/train_reader.py lines STEPS PHOTOS zoo/reader    # finds lines of print
python benchmarks/train_reader.py letters STEPS PHOTOS zoo/reader  # spells a line

PHOTOS is a text file that names photos without print, one a line. printed.py names the fonts and
the word lists, which are Debian's.
"""

import math
import random
import sys
import unicodedata
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from printed import SIDE, patch
from torch import nn

from autov_cli.reader.strips import ALPHABET, HEIGHT, STEP, Line, strip

ROW = 512  # strips are joined end to end into rows of this width


def spelled(text):
    """In lower case, and without accents or rare signs."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    return " ".join("".join(each for each in letters if each in ALPHABET[1:]).split())


def layer(inputs, outputs, kernel=3, stride=1, padding=1, dilation=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Lines(nn.Module):
    """For each 2 by 4 pixels: the log-odds of a line's middle, and the log of its height."""

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(layer(1, 32, 8, 4, 2), layer(32, 16))
        self.middle = nn.Sequential(layer(16, 32, 4, 2), layer(32, 32))
        self.coarse = nn.Sequential(layer(32, 48, 4, 2), layer(48, 48), layer(48, 32, 3, 1, 2, 2))
        self.joined, self.last = layer(32, 16), layer(16, 16)
        self.out = nn.Conv2d(16, 4, 1)

    def forward(self, pixels):
        # Contrast against the neighbourhood, so that faint print counts as much as black.
        def around(values):
            blurred = F.avg_pool2d(F.avg_pool2d(values, 16), 3, 1, 1, count_include_pad=False)
            return F.interpolate(blurred, scale_factor=16, mode="bilinear")

        centred = pixels - around(pixels)
        fine = self.fine(centred / (around(centred.abs()) * 2 + 12))
        middle = self.middle(fine)
        middle = self.joined(middle + F.interpolate(self.coarse(middle), scale_factor=2))
        out = self.out(self.last(fine + F.interpolate(middle, scale_factor=2)))
        return out.unflatten(1, (2, 2)).transpose(2, 3).flatten(2, 3)

    @staticmethod
    def batches(photos):
        ys, xs = np.arange(1, SIDE, 2)[:, None], np.arange(2, SIDE, 4)
        while True:
            pages, wanted = [], np.zeros((6, 3, len(ys), len(xs)), np.float32)
            for core, height, near in wanted:
                page, lines = patch(math.exp(random.uniform(math.log(5), math.log(34))), photos)
                pages.append(np.asarray(page, np.float32))
                for line, _ in lines:
                    columns = (xs > line.left - 1) & (xs < line.right + 1)
                    away = np.abs(ys - line.y_at(xs[columns])) - max(1.6, 0.24 * line.height)
                    core[:, columns] = np.maximum(core[:, columns], (0.5 - away / 2).clip(0, 1))
                    height[:, columns] = np.where(
                        away < 1, math.log(line.height / 12), height[:, columns]
                    )
                near[:] = core > 0.3
            yield torch.from_numpy(np.stack(pages))[:, None], torch.from_numpy(wanted)

    @staticmethod
    def loss(out, wanted):
        core, height, near = wanted.unbind(1)
        finding = F.binary_cross_entropy_with_logits(out[:, 0], core, 1 + core)
        return 5 * finding + ((out[:, 1] - height).abs() * near).sum() / (near.sum() + 100)


class Letters(nn.Module):
    """For each step along a strip: the log-probability of each letter."""

    def __init__(self):
        super().__init__()
        self.shapes = nn.Sequential(
            layer(1, 24, 4, 2),
            layer(24, 48, (4, 3), (2, 1)),
            layer(48, 64, (3, 4), (1, 2)),
            layer(64, 96, (4, 3), (2, 1)),
            layer(96, 176, 3, 1, (0, 1)),
        )
        self.context = nn.ModuleList(layer(176, 176, (1, 3), 1, (0, n), (1, n)) for n in (1, 2, 3))
        self.out = nn.Conv2d(176, len(ALPHABET), 1)

    def forward(self, strips):
        states = self.shapes(strips)
        for each in self.context:
            states = states + each(states)
        return self.out(states)[:, :, 0].mT.log_softmax(-1)

    @staticmethod
    def strips():
        """Upside-down print and empty places are spelled as nothing."""
        while True:
            page, lines = patch(math.exp(random.uniform(math.log(5.3), math.log(17))))
            for line, text in lines * 2:
                if text is None:
                    continue
                size = line.height
                left, right, y = (
                    edge + random.gauss(0, n * size)
                    for edge, n in zip(line, (0.2, 0.2, 0.09), strict=False)
                )
                slope = line.slope + random.gauss(0, 0.12) * size / max(size, right - left)
                cut = strip(
                    page,
                    Line(
                        left, max(right, left + 1), y, slope, size * math.exp(random.gauss(0, 0.11))
                    ),
                )
                yield (cut[::-1, ::-1], "") if random.random() < 0.03 else (cut, spelled(text))

    @classmethod
    def batches(cls, _):
        strips, waiting = cls.strips(), []
        while True:
            rows, texts = np.zeros((10, 1, HEIGHT, ROW), np.float32), []
            for row in rows:
                waiting += (next(strips) for _ in range(1500 - len(waiting)))
                start, said = 0, []
                for _ in range(12):
                    index = random.randrange(len(waiting))
                    if (end := start + waiting[index][0].shape[1]) <= ROW:
                        row[0, :, start:end], text = waiting.pop(index)
                        start = end + STEP
                        said += text.split()
                texts.append([*map(ALPHABET.index, " ".join(said))])
            yield torch.from_numpy(rows), texts

    @staticmethod
    def loss(out, texts):
        letters = torch.tensor([each for text in texts for each in text])
        steps, lengths = [out.shape[1]] * len(texts), [*map(len, texts)]
        summed = F.ctc_loss(out.transpose(0, 1), letters, steps, lengths, 0, "sum", True)
        return summed / len(letters)


def train(net, steps, photos):
    optimiser = torch.optim.AdamW(
        net.parameters(), weight_decay=0.05, betas=(0.9, 0.98), fused=True
    )
    losses = []
    for step, (inputs, wanted) in zip(range(steps), net.batches(photos), strict=False):
        optimiser.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 60, 1, 1.6 * (1 - step / steps))
        loss = net.loss(net(inputs.contiguous(memory_format=torch.channels_last)), wanted)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 2)
        optimiser.step()
        losses.append(loss.item())
        if step % 200 == 0:
            print(step, round(np.mean(losses[-200:]), 3), flush=True)
    return inputs[:2]


def export(net, sample, path):
    free = torch.export.Dim.DYNAMIC
    shapes = ({0: free, 3: free} | ({2: free} if isinstance(net, Lines) else {}),)
    program = torch.onnx.export(
        net.eval(), (sample,), input_names=["pixels"], dynamic_shapes=shapes, verbose=False
    )
    for node in program.model.graph:
        node.metadata_props.clear()  # they hold the paths of the source files
    program.save(path)


def main(part, steps, photos, out):
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    net = {"lines": Lines, "letters": Letters}[part]().to(memory_format=torch.channels_last)
    photos = [Image.open(each).convert("L") for each in Path(photos).read_text().splitlines()]
    export(net, train(net, int(steps), photos), Path(out, f"{part}.onnx"))


if __name__ == "__main__":
    main(*sys.argv[1:])
