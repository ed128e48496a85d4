"""Carry out the looks at a page's print, which cost no tile."""

from collections import defaultdict
from collections.abc import Callable

from autov_cli.pipeline import looks
from autov_cli.pipeline.loaded import LoadedModels
from autov_cli.pipeline.memory import Asked, DocumentMemory, QuestionMemory
from autov_cli.pipeline.plan import Plan
from autov_cli.pipeline.wording import without_instruction
from autov_cli.reader import labels
from autov_cli.reader.layout import PackedPrint, Print
from autov_cli.types import WHOLE, Sheet, turned

_OWN_WORDS = 20  # a PDF's page with fewer may be a scan under a heading
_MOST_PIXELS = 40e6  # that are read; a larger page is shrunk


def read_print(models: LoadedModels, _: Plan, asked: Asked[looks.ReadPrint]) -> list[Print]:
    return _by_file(models, asked, lambda memory, look: _print(models, memory.shared, look.sheet))


def find_labels(
    models: LoadedModels, _: Plan, asked: Asked[looks.FindLabels]
) -> list[list[list[labels.Label]]]:
    def find(memory: QuestionMemory, look: looks.FindLabels) -> list[list[labels.Label]]:
        pages = (_print(models, memory.shared, sheet) for sheet in look.sheets)
        asked = f'"{memory.label}"' if memory.label else without_instruction(memory.question)
        return labels.find_labels(asked, pages)

    return _by_file(models, asked, find)


def _by_file[L, R](
    models: LoadedModels, asked: Asked[L], work: Callable[[QuestionMemory, L], R]
) -> list[R]:
    """One thread for each file, whose memory is not made for several."""
    files: dict[DocumentMemory, list[int]] = defaultdict(list)
    for index, (memory, _) in enumerate(asked):
        files[memory.shared].append(index)
    done = models.hardware.spread(lambda own: {n: work(*asked[n]) for n in own}, files.values())
    results = {index: result for each in done for index, result in each.items()}
    return [results[index] for index in range(len(asked))]


def _print(models: LoadedModels, shared: DocumentMemory, sheet: Sheet) -> Print:
    if sheet not in shared.packed:
        shared.packed[sheet] = _read(models, shared, sheet)
    if sheet not in shared.prints:
        shared.prints[sheet] = shared.packed[sheet].unpacked()
    return shared.prints[sheet]


def _read(models: LoadedModels, shared: DocumentMemory, sheet: Sheet) -> PackedPrint:
    page, size = shared.document.page(sheet.page), shared.size(sheet)
    own = [(word, turned(box, sheet.turn)) for word, box in page.words()]
    if len(own) < _OWN_WORDS:
        shrunk = min(1, _MOST_PIXELS / (size[0] * size[1])) ** 0.5
        read = models.reader()(page.render(WHOLE, sheet.turn, round(shrunk * max(size))))
        if not own or len(read) > 2 * len(own):
            return PackedPrint.of(read, size, is_own=False)
    return PackedPrint.of(own, size, is_own=True)
