"""The table of candidates by name, and the pools made of them."""

import pkgutil
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from autov_cli.errors import InputError
from autov_cli.types import ORIGINAL

if TYPE_CHECKING:
    from PIL.Image import Image

    from autov_cli.candidates.subject import Maker, Subject

ZOOMS = ("zoom-tight", "zoom-wide")
MARKS = ("heatmap", "heatmap-soft", "circle", "blur")
POOLS = {"full": (ORIGINAL, *MARKS, *ZOOMS), "zooms": (ORIGINAL, *ZOOMS)}

# Import strings keep NumPy and torch out of start-up.
_MAKERS: dict[str, "str | Maker"] = {
    name: f"autov_cli.candidates.makers:{name.replace('-', '_')}" for name in POOLS["full"]
}


def register_maker(
    name: str, draw: "Callable[[Image, Subject], Image]", *, beside: bool = False
) -> None:
    """Add a candidate. With `beside` its image follows the plain one; otherwise it replaces it."""
    from autov_cli.candidates.subject import Maker

    if name in _MAKERS or name in POOLS or not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise InputError(f"The name {name!r} is taken or is not a lower-case word; choose another.")
    _MAKERS[name] = Maker(draw, beside)


def find_maker(name: str) -> "Maker":
    maker = _MAKERS[name]
    found: Maker = pkgutil.resolve_name(maker) if isinstance(maker, str) else maker
    return found


def parse_pool(pool: str | Iterable[str]) -> tuple[str, ...]:
    """Candidate names, each once, from names of candidates or pools; a string has commas."""
    words = pool.replace(",", " ").split() if isinstance(pool, str) else pool
    names = [name for word in words for name in POOLS.get(word.lower(), [word.lower()])]
    if unknown := next((name for name in names if name not in _MAKERS), None):
        raise InputError(
            f"There is no candidate {unknown!r}; choose from {', '.join([*_MAKERS, *POOLS])}."
        )
    if not names:
        raise InputError("The pool is empty; name at least one candidate.")
    return tuple(dict.fromkeys(names))


def default_pool(detail: str) -> tuple[str, ...]:
    """Above low detail a marked-up copy would cost every tile again."""
    return POOLS["full" if detail == "low" else "zooms"]
