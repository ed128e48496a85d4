"""Find the images in a folder, and the file that a row means."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from autov_cli.errors import InputError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic"),
    *(".heif", ".hif", ".tif", ".tiff", ".gif", ".bmp", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm"),
    *(".pnm", ".pfm", ".qoi", ".ico", ".psd", ".tga"),
)
_LITTER = {"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini"}
_COCO = re.compile(r"(?:COCO_\w+_)?(\d{12})")


class Folder:
    """The images under `root`, without hidden files and the output folder `skip`."""

    def __init__(self, root: Path, skip: Path | None) -> None:
        self.root = root
        self.names: list[str] = []  # relative, with forward slashes, sorted
        self.others: list[str] = []  # files that are not named like images
        self.notices: list[str] = []
        self._scan(skip)
        self.names.sort()
        self._known = set(self.names)
        self._prefix = f"{root.absolute().as_posix()}/"

    def _scan(self, skip: Path | None) -> None:
        def note(error: OSError) -> None:
            self.notices.append(f"Folder {error.filename} cannot be listed ({error.strerror}).")

        output = os.path.realpath(skip) if skip else None
        # Links are followed, except back to a folder on the way here.
        above = {str(self.root): {os.path.realpath(self.root)}}
        for folder, folders, files in os.walk(self.root, onerror=note, followlinks=True):
            chain = above.pop(str(Path(folder)))
            prefix = "".join(f"{part}/" for part in Path(folder).relative_to(self.root).parts)
            if prefix and "run.json" in files and any(map(_is_results, files)):
                self.notices.append(f"Folder {folder} holds an earlier run and is left out.")
                folders.clear()
                continue
            real = {name: os.path.realpath(Path(folder, name)) for name in filter(_shown, folders)}
            folders[:] = sorted(n for n, path in real.items() if path not in {output, *chain})
            above.update({str(Path(folder, name)): {real[name], *chain} for name in folders})
            for name in filter(_shown, files):
                kind = self.names if name.lower().endswith(IMAGE_SUFFIXES) else self.others
                kind.append(prefix + name)

    def locate(self, name: str) -> tuple[str, bool]:
        """The name as it is spelled on disk, and whether that file exists."""
        if (plain := name.removeprefix(self._prefix).removeprefix("./")) in self._known:
            return plain, True
        if os.path.isfile(self.root / name):  # noqa: PTH113 (Path.is_file raises on long names)
            return name, True
        matches = self._by_spelling.get(_spelling(name), [])
        return (matches[0], True) if len(matches) == 1 else (name, False)

    def name_of(self, image_id: str, split: str | None) -> str:
        """The file for an image id: a COCO number, or a file name without its extension."""
        expected = image_id
        if split and image_id.isdecimal():
            expected = f"COCO_{split.replace('-dev', '')}_{image_id.zfill(12)}.jpg"
        matches = self._by_stem.get(image_id, [])
        matches = [name for name in matches if name.rpartition("/")[2] == expected] or matches
        if len(matches) > 1:
            raise InputError(
                f"image id {image_id} fits both {matches[0]} and {matches[1]}; "
                "name the file in an 'image' field."
            )
        return matches[0] if matches else expected

    @cached_property
    def _by_spelling(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self.names:
            index[_spelling(name)].append(name)
        return index

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self.names:
            stem = name.rpartition("/")[2].rpartition(".")[0]
            index[stem].append(name)
            if (coco := _COCO.fullmatch(stem)) and str(int(coco[1])) != stem:
                index[str(int(coco[1]))].append(name)
        return index


def _shown(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER


def _is_results(name: str) -> bool:
    return name.startswith("results") and name.endswith(".jsonl")


def _spelling(name: str) -> str:
    """A name without what Windows and macOS disregard: slash, case and accent encoding."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").casefold()
