"""Images that a questions file holds as base64."""

import base64
import hashlib
from pathlib import Path

from autov_cli.data import files
from autov_cli.errors import FatalError, InputError

# How each format's first bytes read in base64.
_SUFFIXES = {
    "/9j/": ".jpg",
    "iVBORw0K": ".png",
    "R0lGOD": ".gif",
    "UklGR": ".webp",
    "SUkqA": ".tif",
    "TU0AK": ".tif",
}


def is_embedded(text: str) -> bool:
    """Whether a cell holds an image's data rather than its name."""
    if text.startswith("data:image/"):
        return True
    return len(text) > 32 and "." not in text and (len(text) > 255 or bool(_suffix(text)))


def store(text: str) -> Path:
    """Write the image once, under a name made from its content."""
    encoded = "".join(text.rpartition(",")[2].split()).rstrip("=")
    try:
        data = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise InputError("the image is not valid base64; export the row again.") from None
    path = files.home() / "images" / (hashlib.sha256(data).hexdigest()[:32] + _suffix(encoded))
    try:
        if not path.is_file() or path.stat().st_size != len(data):
            files.write_atomic(path, data)
    except OSError as error:
        raise FatalError(
            f"Cannot unpack images into {path.parent} ({error.strerror}); "
            "set AUTOV_HOME to a folder with free space."
        ) from error
    return path


def _suffix(encoded: str) -> str:
    return next((suffix for start, suffix in _SUFFIXES.items() if encoded.startswith(start)), "")
