"""Arguments and options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from autov_cli.types import CONCURRENCY
from autov_cli.zoo import DEFAULT_MODEL

if TYPE_CHECKING:
    from autov_cli.pipeline.plan import ModelSetup

_MODEL, _ENDPOINT, _PROMPTS, _BATCH = "Model", "Endpoint", "Visual prompts", "Batch"

Images = Annotated[Path, Argument(help="An image, a PDF, or a folder of them.", show_default=False)]
Paths = Annotated[
    list[str] | None,
    Argument(metavar="PATH...", help="Images, PDFs or folders; - for stdin.", show_default=False),
]
PathsAndQuestion = Annotated[
    list[str] | None,
    Argument(
        metavar="PATH... QUESTION",
        help="Images, PDFs or folders (- for stdin), and last the question.",
        show_default=False,
    ),
]
FilesFrom = Annotated[
    str | None,
    Option(metavar="FILE", help="A list of paths, one a line or from find -print0; - for stdin."),
]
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
Locale = Annotated[
    str | None, Option(metavar="en_US", help="Settles values such as 03/04/25 and 60.000.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, one object a line.")]

Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.", rich_help_panel=_MODEL)]
Detail = Annotated[
    Literal["auto", "low", "medium", "high"],
    Option(
        help="auto searches; the others set how many tiles the image gets.",
        case_sensitive=False,
        rich_help_panel=_PROMPTS,
    ),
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


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **settings)


@dataclass(frozen=True)
class LocalModel:
    model: Annotated[str, _option(_MODEL, "A zoo name, hub id or folder.")] = DEFAULT_MODEL
    device: Device = "auto"
    exact: Annotated[bool, _option(_MODEL, "Run transformers' own code.", "--exact")] = False
    batch_size: Annotated[
        int | None,
        _option(_MODEL, "Questions at once. Default: what a GPU holds; 1 on a CPU.", min=1),
    ] = None

    def setup(self) -> ModelSetup:
        from autov_cli.pipeline.plan import ModelSetup

        given = vars(self).copy()
        return ModelSetup(given.pop("model"), given.pop("ranker", None), **given)


@dataclass(frozen=True)
class RankingModel(LocalModel):
    ranker: Annotated[
        str | None,
        _option(_MODEL, "A zoo name or a folder from `train`. Default: the model's own."),
    ] = None
    transfer: Annotated[
        bool, _option(_MODEL, "Let a ranker trained on another model pick.", "--transfer")
    ] = False


@dataclass(frozen=True)
class AnsweringModel(RankingModel):
    endpoint: Annotated[
        str | None,
        _option(
            _ENDPOINT,
            "Answer through this OpenAI-compatible server; --model is its name for the model.",
            metavar="URL",
        ),
    ] = None
    concurrency: Annotated[int, _option(_ENDPOINT, "Requests at once.", min=1, max=64)] = (
        CONCURRENCY
    )
    max_side: Annotated[
        int | None, _option(_ENDPOINT, "The longest side of each image sent, in pixels.", min=32)
    ] = None
    reasoning_effort: Annotated[
        str | None, _option(_ENDPOINT, "For a thinking model, such as none or low.")
    ] = None


@dataclass(frozen=True)
class Batching:
    as_json: Json = False
    limit: Annotated[int | None, _option(_BATCH, "Only the first N rows.", min=1)] = None
    pages: Annotated[
        str | None, _option(_BATCH, "Look only at these pages of each file.", metavar="1-3,7")
    ] = None
    each_page: Annotated[
        bool, _option(_BATCH, "Make a row for each page of a file.", "--each-page")
    ] = False
    shard: Annotated[
        str | None, _option(_BATCH, "Only part I of N, counted from 0.", metavar="I/N")
    ] = None
    engine: Annotated[
        Literal["local", "ray"], _option(_BATCH, "Run here, or on Ray.", case_sensitive=False)
    ] = "local"
    overwrite: Annotated[
        bool, _option(_BATCH, "Discard the rows of a job with other settings.", "--overwrite")
    ] = False
    dry_run: Annotated[
        bool, _option(_BATCH, "Check the inputs and count the rows.", "--dry-run")
    ] = False
    follow_links: Annotated[
        bool, _option(_BATCH, "Also read links that leave the folder.", "--follow-links")
    ] = False
