from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from autov_cli.cli import options as o
from autov_cli.cli.output import say, show_json, show_table
from autov_cli.types import MAX_NEW_TOKENS
from autov_cli.zoo import DEFAULT_MODEL

if TYPE_CHECKING:
    from collections.abc import Sequence


def evaluate(
    images: o.Images,
    questions: o.GoldQuestions,
    out: o.RequiredOut,
    as_json: o.Json = False,
    details: Annotated[
        str, Option("--detail", metavar="A,B", help="The details to compare with the stock model.")
    ] = "low,medium,high",
    gate: Annotated[
        Path | None, Option(help="Also compare this ranker from `train --method gate`.")
    ] = None,
    brief: o.Brief = True,
    max_new_tokens: o.MaxNewTokens = MAX_NEW_TOKENS,
    pool: o.Pool = None,
    model: o.Model = DEFAULT_MODEL,
    ranker: o.Ranker = None,
    transfer: o.Transfer = False,
    device: o.Device = "auto",
    endpoint: o.Endpoint = None,
    concurrency: o.Concurrency = o.CONCURRENCY,
    limit: o.Limit = None,
    shard: o.Shard = None,
    engine: o.Engine = "local",
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
) -> None:
    """Score the stock model, each candidate and the ranker on the same questions.

    Example: autov eval ./images --questions gold.jsonl -o report/
    """
    from autov_cli.cli.batch import Batch
    from autov_cli.evaluation.study import Study
    from autov_cli.pipeline.plan import Lineup

    batch = Batch(images, None, questions, out, False, limit, shard, engine, overwrite, dry_run)
    batch.require_answers()
    lineup = Lineup(model, ranker, device, False, transfer, endpoint)
    study = Study(out, batch.examples, lineup, gate)
    tasks = study.tasks(details, pool, brief, max_new_tokens, concurrency if endpoint else None)
    failed = 0
    for name, task in tasks.items():
        say(f"Answering: {name}.")
        failed += batch.run(task, out=study.folder(name)).failed
    if shard:
        say("When every shard is done, run the same command without --shard for the report.")
    elif not dry_run:
        report = study.report(list(tasks))
        show_json(report) if as_json else _show(report["overall"])
        say(f"The report is in {out}.")
    raise Exit(1 if failed else 0)


def _show(table: "Sequence[dict[str, Any]]") -> None:
    lines = (
        (
            line["strategy"],
            line["n"],
            "{:.1f} ({:.1f} to {:.1f})".format(line["score"], *line["interval"]),
            "{:+.1f} ({:+.1f} to {:+.1f})".format(line["gain"], *line["gain_interval"]),
            line["image_tokens"],
            f"{line['seconds']:.2f}",
            line["failed"],
        )
        for line in table
        if line["kind"] != "ablation"
    )
    show_table(
        [("strategy", "n", "score (95%)", "against stock", "tokens", "seconds", "failed"), *lines]
    )
