"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

_MODEL, _PROMPTS, _BATCH = "Model", "Visual prompts", "Batch"

Images = Annotated[Path, Argument(help="An image, or a folder of images.", show_default=False)]
Question = Annotated[str | None, Argument(help="The question, asked of every image.")]
Questions = Annotated[
    str | None,
    Option("--questions", "-q", metavar="FILE", help="JSONL, JSON, CSV or TSV rows; - for stdin."),
]
GoldQuestions = Annotated[
    str, Option("--questions", "-q", metavar="FILE", help="Rows with `answers`; - for stdin.")
]
Brief = Annotated[bool, Option(help="Ask for short answers.")]
MaxNewTokens = Annotated[int, Option(min=1, help="Cut answers here.")]
Out = Annotated[
    Path | None, Option("--out", "-o", help="Save rows in this folder; a rerun continues there.")
]
RequiredOut = Annotated[
    Path, Option("--out", "-o", help="Save in this folder; a rerun continues there.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, one object a line.")]

Model = Annotated[str, Option(help="A zoo name, hub id or folder.", rich_help_panel=_MODEL)]
Ranker = Annotated[
    str | None,
    Option(
        help="A zoo name or a folder from `train`. Default: the model's own.",
        rich_help_panel=_MODEL,
    ),
]
Transfer = Annotated[
    bool,
    Option(
        "--transfer", help="Let a ranker trained on another model pick.", rich_help_panel=_MODEL
    ),
]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.", rich_help_panel=_MODEL)]
Exact = Annotated[
    bool,
    Option(
        "--exact", help="Encode and answer with transformers' own code.", rich_help_panel=_MODEL
    ),
]

Endpoint = Annotated[
    str | None,
    Option(
        metavar="URL",
        help="Answer through this OpenAI-compatible server; --model is its name for the model.",
        rich_help_panel=_MODEL,
    ),
]
CONCURRENCY = 4
Concurrency = Annotated[
    int, Option(min=1, max=64, help="Requests to an endpoint at once.", rich_help_panel=_BATCH)
]

Detail = Annotated[
    Literal["low", "medium", "high"],
    Option(help="How many tiles the image gets.", case_sensitive=False, rich_help_panel=_PROMPTS),
]
AskDetail = Annotated[
    Literal["auto", "low", "medium", "high"],
    Option(help="How many tiles the image gets.", case_sensitive=False, rich_help_panel=_PROMPTS),
]
Pool = Annotated[
    str | None,
    Option(
        metavar="A,B,C", help="The candidates to use, or a pool's name.", rich_help_panel=_PROMPTS
    ),
]
Candidate = Annotated[
    str | None,
    Option(metavar="NAME", help="Skip ranking and take this one.", rich_help_panel=_PROMPTS),
]

Limit = Annotated[int | None, Option(min=1, help="Only the first N rows.", rich_help_panel=_BATCH)]
Shard = Annotated[
    str | None,
    Option(metavar="I/N", help="Only part I of N, counted from 0.", rich_help_panel=_BATCH),
]
Engine = Annotated[
    Literal["local", "ray"],
    Option(help="Run here, or on Ray.", case_sensitive=False, rich_help_panel=_BATCH),
]
Overwrite = Annotated[
    bool,
    Option("--overwrite", help="Discard rows made with other settings.", rich_help_panel=_BATCH),
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Check the inputs and count the rows.", rich_help_panel=_BATCH)
]
