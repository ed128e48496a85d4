"""Turn an image or a folder, and a question or a questions file, into checked examples."""

import hashlib
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autov_cli.data import embedded, fields, vqa
from autov_cli.data.fields import Fields
from autov_cli.data.folders import Folder
from autov_cli.data.records import Record, read_records, source_name
from autov_cli.errors import InputError
from autov_cli.types import Example

_MAX_PATH = 4096
_NAMED = 5  # of the files that are left out


@dataclass(frozen=True, slots=True)
class Inputs:
    """The rows of a job in input order, with unique ids, and what to tell the user of them."""

    examples: list[Example]
    notices: list[str]


def check_question(text: str) -> str:
    """Return the question without outer space or LLaVA's `<image>` marker, or refuse it."""
    try:
        return fields.clean_question(text)
    except InputError as error:
        raise InputError(str(error)[0].upper() + str(error)[1:]) from None


def read_inputs(
    images: Path, question: str | None, questions: str | None, *, skip: Path | None = None
) -> Inputs:
    """Read and check every row, without decoding any image.

    `questions` is a file or "-", and `skip` is the output folder. A row that cannot be run
    comes back with `error` set; a problem with the whole input raises InputError.
    """
    if question is not None and questions is not None:
        raise InputError("Both a question and --questions were given; keep one of them.")
    try:
        images.stat()
    except OSError as error:
        swapped = question and os.path.exists(question)  # noqa: PTH110 - Path's can raise
        fix = "put the question last" if swapped else "give an image or a folder of images"
        raise InputError(f"Cannot read {images} ({error.strerror}); {fix}.") from error
    if questions is not None:
        return _Reader(images, questions, skip).read()
    if question is None:
        raise InputError("No question was given; add one in quotes, or --questions FILE.")
    return _ask_of_all(images, check_question(question), skip)


def _ask_of_all(images: Path, question: str, skip: Path | None) -> Inputs:
    if not images.is_dir():
        name, shown = fields.printable(images.name), fields.printable(str(images))
        return Inputs([Example(name, shown, question, images)], [])
    if skip is not None and skip.exists() and skip.samefile(images):
        raise InputError(
            f"The output folder is the images folder, so a rerun would read its own results; "
            f"choose another, such as {images / 'results'}."
        )
    folder = Folder(images, skip)
    if not folder.names:
        raise InputError(f"No images were found in {images}; give a folder that holds some.")
    shown_names = map(fields.printable, folder.names)
    examples = [
        Example(shown, shown, question, images / name)
        for name, shown in zip(folder.names, shown_names, strict=True)
    ]
    others = folder.others
    named = ", ".join(sorted(others)[:_NAMED] + ["…"] * (len(others) > _NAMED))
    skipped = [f"Left out {_count(len(others), 'file')} without an image extension: {named}"]
    return Inputs(examples, folder.notices + (skipped if others else []))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _derive_id(*parts: str) -> str:
    """An id from the row's content, so that it does not move when other rows do."""
    return hashlib.sha256("\0".join(parts).encode("utf-8", "replace")).hexdigest()[:16]


def _excerpt(value: object) -> str:
    return fields.printable(value[:200]) if isinstance(value, str) else ""


class _Reader:
    """One pass over a questions file."""

    def __init__(self, images: Path, source: str, skip: Path | None) -> None:
        self.images, self.source, self.name = images, source, source_name(source)
        self.folder = Folder(images, skip) if images.is_dir() else None
        self.notices = list(self.folder.notices) if self.folder else []
        self.examples: list[Example] = []
        self.given: dict[str, str] = {}  # id -> its place in the file
        self.derived: list[int] = []  # positions of the rows without an id
        self.paths: dict[str, Path] = {}  # image as given -> its file
        self.used: set[str] = set()  # images of the folder that have a question
        self.missing: set[Path] = set()
        self.unpacked: dict[str, Path] = {}  # id -> the image that its row holds

    def read(self) -> Inputs:
        first: Record | None = None
        any_question = any_image = False
        for record in read_records(self.source, self.notices):
            row = record.fields
            first = first or record
            any_question = any_question or fields.has_question(row)
            any_image = any_image or not row.keys().isdisjoint(fields.IMAGE + fields.IMAGE_ID)
            self._add(record)
        if first is None:
            raise InputError(f"There are no questions in {self.name}; add at least one row.")
        where = f"{self.name}, {first.place}"
        if not any_question:
            problem = first.problem or "no row has a question; call that field 'question'."
            raise InputError(f"{where}: {problem}")
        if self.folder and not any_image:
            raise InputError(
                f"{where}: no row names an image; add an 'image' field, or give one image "
                "instead of a folder."
            )
        self._settle_ids()
        self._share_images()
        self._join_annotations()
        self._drop_other_images()
        self._summarise()
        return Inputs(self.examples, self.notices)

    def _add(self, record: Record) -> None:
        row, given = record.fields, None
        try:
            given = fields.given_id(row)
            if record.problem:
                raise InputError(record.problem)
            example = self._example(row, given)
        except InputError as error:
            example = self._failed(record, given, str(error))
        if given is None:
            self.derived.append(len(self.examples))
        elif str(given) in self.given:
            raise InputError(
                f"{self.name}, {record.place}: id {given!r} is also on {self.given[str(given)]}; "
                "make the ids unique, or remove them to have them derived."
            )
        else:
            self.given[str(given)] = record.place
        self.examples.append(example)

    def _example(self, row: Fields, given: str | int | None) -> Example:
        image, path = self._image(row, given)  # first, since other rows may share it
        question = fields.clean_question(fields.raw_question(row))
        hint = fields.as_text(row.get("hint"), "hint")
        choices = fields.choices_of(row)
        if hint or choices:
            fields.check_length(hint + question + "".join(choices), "question with its choices")
        if given is None:
            name = image if self.folder else path.name
            given = _derive_id(name, question, hint, *choices)
        return Example(given, image, question, path, hint or None, choices, fields.gold_of(row))

    def _failed(self, record: Record, given: str | int | None, problem: str) -> Example:
        image = _excerpt(fields.first(record.fields, fields.IMAGE))
        image = "" if embedded.is_embedded(image) else image
        question = _excerpt(fields.raw_question(record.fields))
        gold = None
        with suppress(InputError):  # with its answers, a failed row still counts in a score
            gold = fields.gold_of(record.fields)
        return Example(
            _derive_id(image, question, record.raw) if given is None else given,
            image,
            question,
            self.paths.get(image, self.images),
            gold=gold,
            error=fields.printable(f"{self.name}, {record.place}: {problem}"),
        )

    def _image(self, row: Fields, given: str | int | None) -> tuple[str, Path]:
        """The image as the row names it, and its file."""
        values = fields.as_list(fields.first(row, fields.IMAGE))
        if len(values) > 1 or row.get("image2"):
            raise InputError("the row has several images; give one image for each question.")
        value = values[0] if values else None
        if isinstance(value, dict):  # as the datasets library exports an image
            value = value.get("path") or value
        name = fields.as_text(value, "image")
        if embedded.is_embedded(name):
            path = embedded.store(name)
            if given is not None:
                self.unpacked[str(given)] = path
            return _excerpt(fields.first(row, fields.IMAGE_PATH)) or path.name, path
        if not name and (key := fields.as_text(fields.first(row, fields.IMAGE_ID), "image id")):
            split = fields.as_text(row.get("datasubtype"), "data subtype")
            name = self.folder.name_of(key, split) if self.folder else key
        if not name:
            if self.folder:
                raise InputError("the row names no image; fill in its 'image' field.")
            return fields.printable(str(self.images)), self.images
        if name not in self.paths:
            self.paths[name] = self._locate(name)
        return name, self.paths[name]

    def _locate(self, name: str) -> Path:
        if name.startswith(("http://", "https://", "s3://", "gs://")):
            raise InputError("the image is a URL; download it and give its path.")
        if len(name) > _MAX_PATH:
            raise InputError("the image is neither a path nor base64; correct it.")
        if self.folder is None:
            base, own = name.replace("\\", "/").rpartition("/")[2], self.images
            same = base in (own.name, own.stem) or own.stem.endswith(f"_{base.zfill(12)}")
            if same and not self._is_another_file(name):
                return own
            self.missing.add(own / name)
            return own / name
        found, exists = self.folder.locate(name)
        path = self.images / found
        if not exists:
            self.missing.add(path)
        self.used.add(found)
        return path

    def _is_another_file(self, name: str) -> bool:
        """Whether b/1.jpg names a neighbour of the one image a/1.jpg."""
        for parent in self.images.absolute().parents:
            with suppress(OSError):
                return not (parent / name).samefile(self.images)
        return False

    def _settle_ids(self) -> None:
        """Number the repeats of a derived id, keeping clear of the given ones."""
        repeats: Counter[str | int] = Counter()
        for at in self.derived:
            base = self.examples[at].id
            while True:
                repeats[base] += 1
                unique = base if repeats[base] == 1 else f"{base}-{repeats[base]}"
                if unique not in self.given:
                    break
            if unique != base:
                self.examples[at] = replace(self.examples[at], id=unique)

    def _share_images(self) -> None:
        """In VLMEvalKit's files, an image cell may be the index of the row that holds it."""
        if not self.unpacked:
            return
        for at, example in enumerate(self.examples):
            if example.path in self.missing and (path := self.unpacked.get(example.image)):
                self.examples[at] = replace(example, path=path)

    def _join_annotations(self) -> None:
        if any(example.gold for example in self.examples) or not self.given:
            return
        path = vqa.annotations_beside(Path(self.source))
        if path is None:
            return
        golds = vqa.read_annotations(path)
        self.examples = [replace(row, gold=golds.get(str(row.id))) for row in self.examples]
        joined = sum(example.gold is not None for example in self.examples)
        self.notices.append(f"Took the answers of {_count(joined, 'question')} from {path}.")

    def _drop_other_images(self) -> None:
        """With one image, rows about other images are no part of the job."""
        if self.folder or not self.missing:
            return
        kept = [example for example in self.examples if example.path not in self.missing]
        if not kept:
            raise InputError(
                f"No row of {self.name} is about {self.images.name}; give the folder of images "
                "instead, or remove the 'image' field."
            )
        if dropped := len(self.examples) - len(kept):
            self.notices.append(f"Left out {_count(dropped, 'row')} about other images.")
        self.examples = kept

    def _summarise(self) -> None:
        if errors := [example.error for example in self.examples if example.error]:
            self.notices.append(f"{_count(len(errors), 'row')} cannot be run; first: {errors[0]}")
        if absent := [row.path for row in self.examples if row.path in self.missing]:
            self.notices.append(
                f"Found no image file for {_count(len(absent), 'row')}; first: {absent[0]}."
            )
        if self.folder and (idle := sum(name not in self.used for name in self.folder.names)):
            self.notices.append(f"Left out {_count(idle, 'image')} that no question names.")
