"""A ranker's folder, and the card that says what it is."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from autov_cli.errors import InputError
from autov_cli.types import ORIGINAL

FORMAT = 2  # format 1 had no search
CARD, WEIGHTS, HEAD = "card.json", "head.safetensors", "head.onnx"
SEARCH = "search.onnx"
_IMAGE_DIGITS = 12  # of a digest: with a million images, one in 280 million matches by chance


@dataclass(frozen=True)
class Card:
    backbone: str  # the hub id or folder of the model whose features the head reads
    backbone_revision: str
    candidates: list[str]  # in the order of the head's `kinds`
    pools: dict[str, list[str]]  # detail -> the candidates that were labelled at it
    margin: float  # how far a candidate must outscore `original` to win
    network: dict[str, Any]
    high_price: float | None = None  # see `Escalation`; None if the ranker has none
    search: dict[str, Any] = field(default_factory=dict)  # empty if it cannot search
    training: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # data, licences, commands
    checksums: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The card in `folder`, once the files that it lists have passed their checksums."""
        try:
            values = json.loads((folder / CARD).read_bytes())
            if (version := values.pop("format")) not in range(1, FORMAT + 1):
                raise InputError(
                    f"The ranker in {folder} has format {version}, and this autov reads "
                    f"formats up to {FORMAT}; upgrade autov."
                )
            card = cls(**values)
            damaged = [n for n in card.files if sha256(folder / n) != card.checksums[n]]
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(
                f"{folder} is not a whole ranker ({error}); give a folder that `autov train` wrote."
            ) from error
        if damaged:
            raise InputError(f"{folder / damaged[0]} fails its checksum; copy or train it again.")
        return card

    @property
    def files(self) -> tuple[str, ...]:
        """Those that lie beside the card."""
        return (WEIGHTS, HEAD, SEARCH) if self.search else (WEIGHTS, HEAD)

    def to_bytes(self, indent: int | None = 2) -> bytes:
        return (json.dumps({"format": FORMAT, **asdict(self)}, indent=indent) + "\n").encode()

    def kind(self, candidate: str) -> int:
        return self.candidates.index(candidate) + 1 if candidate in self.candidates else 0

    def winner(self, scores: Mapping[str, float]) -> str:
        """The plain image wins unless another is clearly better; among equals, the first does."""
        return max(scores, key=lambda name: scores[name] + self.margin * (name == ORIGINAL))

    def trained_on(self, content_digest: str) -> bool:
        """Whether an image, given by the hex SHA-256 of its file or its start, was in the labels.

        Images that were held out count, since they chose the epoch. A card that lists no
        images says no.
        """
        return content_digest[:_IMAGE_DIGITS] in self._images

    @cached_property
    def _images(self) -> frozenset[str]:
        return frozenset(self.training.get("images", "").split())

    @property
    def revision(self) -> str:
        """Changes whenever the ranker's choices could."""
        deciding = (sorted(self.checksums.items()), self.margin, self.high_price)
        trusts = (self.search[key] for key in ("trust", "field_trust") if key in self.search)
        text = repr(deciding) + "".join(map(json.dumps, trusts))
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def pack_images(content_digests: Iterable[str]) -> str:
    """The value of a card's `training["images"]`."""
    return " ".join(sorted({each[:_IMAGE_DIGITS] for each in content_digests}))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
