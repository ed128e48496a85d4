"""Draw the pages of a PDF, and read its text, with PDFium."""

import itertools
import logging
import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
from PIL import Image

from autov_cli.data.images import check_size, explained
from autov_cli.data.pages import Document, Page, Pixels, scaled
from autov_cli.data.uploads import File
from autov_cli.errors import InputError
from autov_cli.types import Box, Size, Word

_PRINT_SCALE = 200 / 72  # pixels a point
_POSTER_PIXELS = 64_000_000  # a sheet larger than A0 gets a lower resolution
_SCAN_SHARE = 0.5  # of the page, that an image covers to count as a scan
_LOSSY_FILTERS = {"DCTDecode", "JPXDecode"}
_PAGES_PER_OPENING = 16
_GRID = 1_000_000  # PDFium converts positions to whole pixels only
_LINE_END_HYPHEN = "\x02"

# PDFium is not thread-safe, even across documents. The lock is re-entrant because the garbage
# collector may close a forgotten document while its thread holds the lock.
_PDFIUM = threading.RLock()
# It advises a custom build for each form that also has an XFA version, though these draw well.
logging.getLogger("pypdfium2").setLevel(logging.ERROR)


class _Reader:
    """PDFium's handles on one file, of which one page is loaded. Callers hold the lock."""

    def __init__(self, path: File, name: str) -> None:
        self._name = name
        self._pdf: pdfium.PdfDocument | None = None
        self._page: pdfium.PdfPage | None = None
        self._number = self._loads = 0
        self.file = path.open("rb")

    def pdf(self) -> pdfium.PdfDocument:
        if self._pdf is None:
            try:
                self._pdf = pdfium.PdfDocument(self.file)
            except pdfium.PdfiumError as error:
                raise InputError(f"{self._name} {_refusal(error.err_code)}.") from error
            if self._pdf.get_formtype() == pdfium_c.FORMTYPE_XFA_FULL:
                raise InputError(
                    f"{self._name} is an XFA form, which autov cannot draw; "
                    "print it to a new PDF from Adobe Reader."
                )
            self._pdf.init_forms()
            if self._pdf.formenv:
                pdfium_c.FPDF_RemoveFormFieldHighlight(self._pdf.formenv)
        return self._pdf

    def page(self, number: int) -> pdfium.PdfPage:
        if self._page is None or number != self._number:
            self._loads += 1
            # PDFium keeps every stream that it has read until the document is closed.
            self._unload(whole=self._loads % _PAGES_PER_OPENING == 0)
            self._page, self._number = self.pdf()[number - 1], number
        return self._page

    def close(self) -> None:
        with _PDFIUM:
            self._unload(whole=True)
            self.file.close()

    def _unload(self, *, whole: bool) -> None:
        if self._page is not None:
            self._page.close()
            self._page = None
        if whole and self._pdf is not None:
            self._pdf.close()
            self._pdf = None


class Pdf(Document):
    def __init__(self, path: File) -> None:
        name = f"PDF {path}"
        self._path = path
        with explained(name), _PDFIUM:
            self._reader = _Reader(path, name)
            # Left to pypdfium2, a forgotten document would be closed without the lock.
            self._close = weakref.finalize(self, self._reader.close)
            try:
                super().__init__(name, len(self._reader.pdf()))
            except BaseException:
                self.close()
                raise

    def draw(self, page: Page, region: Pixels, long_side: int | None) -> Image.Image:
        size = scaled(region, long_side)
        zoom_x, zoom_y = size[0] / (region[2] - region[0]), size[1] / (region[3] - region[1])
        corner = -round(region[0] * zoom_x), -round(region[1] * zoom_y)
        place = *corner, round(page.size[0] * zoom_x), round(page.size[1] * zoom_y), 0
        # PdfPage.render rounds sizes up, which would resample a scan and miss `long_side`.
        with (
            self._loaded(page.number) as sheet,
            closing(pdfium.PdfBitmap.new_native(*size, pdfium_c.FPDFBitmap_BGR)) as bitmap,
        ):
            bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
            pdfium_c.FPDF_RenderPageBitmap(bitmap, sheet, *place, pdfium_c.FPDF_ANNOT)
            if sheet.formenv:
                pdfium_c.FPDF_FFLDraw(sheet.formenv, bitmap, sheet, *place, pdfium_c.FPDF_ANNOT)
            image: Image.Image = bitmap.to_pil()  # a copy, for this pixel format
            return image

    def words(self, page: Page) -> list[Word]:
        with self._loaded(page.number) as sheet, closing(sheet.get_textpage()) as text:
            display = pdfium.PdfPosConv(sheet, (0, 0, _GRID, _GRID, 0))
            boxed = ((word, _box(text, indices, display)) for word, indices in _words(text))
            return [(word, box) for word, box in boxed if box[0] < box[2] and box[1] < box[3]]

    def close(self) -> None:
        self._close()

    def _describe(self, number: int) -> Page:
        with self._loaded(number) as sheet:
            return Page(self, number, *_size_and_loss(sheet, self._name_of(number)))

    @contextmanager
    def _loaded(self, number: int) -> Iterator[pdfium.PdfPage]:
        with _PDFIUM:
            if self._reader.file.closed:
                raise ValueError(f"{self.name} is closed.")
            with explained(self._name_of(number)):
                yield self._reader.page(number)

    def _name_of(self, number: int) -> str:
        return f"Page {number} of {self._path}"


def _refusal(code: int | None) -> str:
    if code in (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY):
        return "is locked with a password or certificate; save a copy without one"
    return "is cut short, damaged or without pages; copy or export it again"


def _size_and_loss(sheet: pdfium.PdfPage, name: str) -> tuple[Size, bool]:
    """The page's nominal size, and whether it is a scan that was stored with loss."""
    width, height = sheet.get_size()
    check_size((math.ceil(width), math.ceil(height)), name)
    scan_scale, lossy, drawn = 0.0, False, False
    for item in sheet.get_objects():
        if isinstance(item, pdfium.PdfImage):
            check_size(pixels := item.get_px_size(), f"An image on p{name[1:]}")
            if (area := _area(item)) >= _SCAN_SHARE * width * height:
                scan_scale = max(scan_scale, math.sqrt(math.prod(pixels) / area))
                lossy = lossy or not _LOSSY_FILTERS.isdisjoint(item.get_filters())
                continue
        drawn = drawn or _shows(item)
    print_scale = min(_PRINT_SCALE, math.sqrt(_POSTER_PIXELS / (width * height)))
    scale = scan_scale if scan_scale and not drawn else max(scan_scale, print_scale)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    check_size(size, name)
    return size, lossy and not drawn


def _area(image: pdfium.PdfObject) -> float:
    """The square points that an image covers: its unit square, through every enclosing matrix."""
    area, item = 1.0, image
    while item is not None:
        matrix = item.get_matrix()
        area *= abs(matrix.a * matrix.d - matrix.b * matrix.c)
        item = item.container
    return area


def _shows(item: pdfium.PdfObject) -> bool:
    """False for a mere group, and for the hidden text that OCR lays over a scan."""
    if item.type == pdfium_c.FPDF_PAGEOBJ_TEXT:
        mode = pdfium_c.FPDFTextObj_GetTextRenderMode(item)
        return bool(mode != pdfium_c.FPDF_TEXTRENDERMODE_INVISIBLE)
    return bool(item.type != pdfium_c.FPDF_PAGEOBJ_FORM)


def _words(text: pdfium.PdfTextPage) -> Iterator[tuple[str, list[int]]]:
    """Each word, with the indices of its characters."""
    codes = (pdfium_c.FPDFText_GetUnicode(text, index) for index in range(text.count_chars()))
    letters = [chr(code) if 0 < code <= 0x10FFFF else " " for code in codes]
    # PDFium joins the halves of a hyphenated word, whose box would then span two lines.
    lines = list(itertools.accumulate((c == _LINE_END_HYPHEN for c in letters), initial=0))
    runs = itertools.groupby(range(len(letters)), lambda i: (letters[i].isspace(), lines[i]))
    for (blank, _), run in runs:
        if not blank:
            indices = list(run)
            word = "".join(letters[index] for index in indices).replace(_LINE_END_HYPHEN, "-")
            # Characters past U+FFFF come as two halves.
            yield word.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), indices


def _box(text: pdfium.PdfTextPage, indices: list[int], display: pdfium.PdfPosConv) -> Box:
    """The part of the displayed page that these characters take."""
    lefts, bottoms, rights, tops = zip(*map(text.get_charbox, indices), strict=True)
    corners = display.to_bitmap(min(lefts), max(tops)), display.to_bitmap(max(rights), min(bottoms))
    (left, right), (top, bottom) = (
        sorted(min(max(value / _GRID, 0.0), 1.0) for value in axis)
        for axis in zip(*corners, strict=True)
    )
    return left, top, right, bottom
