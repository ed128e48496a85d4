"""The answers that the VQA data sets keep in a file of their own."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from autov_cli.errors import InputError
from autov_cli.types import Gold


def annotations_beside(questions: Path) -> Path | None:
    """The annotations file of a questions file, by VQA's naming."""
    if questions.suffix != ".json" or "questions" not in questions.name:
        return None
    name = questions.name.replace("questions", "annotations")
    names = (re.sub("OpenEnded_|MultipleChoice_", "", name), name)
    return next((path for path in map(questions.with_name, names) if path.is_file()), None)


def read_annotations(path: Path) -> dict[str, Gold]:
    """Each question's answers, by its id as text."""
    golds: dict[str, Gold] = {}

    def collect(value: dict[str, Any]) -> str | None:
        # Shrinking each object as it is parsed keeps millions of answers out of memory.
        if "question_id" in value and "answers" in value:
            answers = tuple(str(answer) for answer in value["answers"] if answer is not None)
            if answers:
                golds[str(value["question_id"])] = Gold(answers, metric="vqa")
        return sys.intern(str(value["answer"])) if "answer" in value else None

    try:
        json.loads(path.read_bytes(), object_hook=collect)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"Cannot read the answers in {path} ({error}); replace the file or move it away."
        ) from error
    return golds
