from typing import Annotated

from typer import Option

from autov_cli.cli import options as o
from autov_cli.cli.output import say
from autov_cli.zoo import DEFAULT_MODEL


def label(
    images: o.Images,
    questions: o.GoldQuestions,
    out: o.RequiredOut,
    as_json: o.Json = False,
    brief: o.Brief = True,
    grade: Annotated[
        bool, Option("--grade", help="Also answer from each candidate, and score the replies.")
    ] = False,
    detail: o.Detail = "low",
    pool: o.Pool = None,
    model: o.Model = DEFAULT_MODEL,
    device: o.Device = "auto",
    exact: o.Exact = False,
    limit: o.Limit = None,
    shard: o.Shard = None,
    engine: o.Engine = "local",
    overwrite: o.Overwrite = False,
    dry_run: o.DryRun = False,
) -> None:
    """Record each candidate's loss on the gold answer, and the features for training.

    Example: autov label ./images --questions gold.jsonl -o labels/
    """
    from dataclasses import replace

    from autov_cli.cli.batch import Batch, finish
    from autov_cli.jobs.run import read_rows
    from autov_cli.pipeline.plan import Lineup
    from autov_cli.pipeline.task import Task
    from autov_cli.ranker.filters import apply_filters

    batch = Batch(images, None, questions, out, as_json, limit, shard, engine, overwrite, dry_run)
    batch.require_answers()
    lineup = Lineup(model, device=device, exact=exact)
    plan = replace(lineup.plan_drawing(detail, pool), brief=brief)
    step = "autov_cli.training.label:label_step"
    summary = batch.run(
        Task("label", lineup, plan, step, ("losses",), {"grade": grade}, uses_gold=True)
    )
    if not dry_run:
        losses = [list(row["losses"].values()) for row in read_rows(out) if not row["error"]]
        say(f"{len(losses):,} labelled: {apply_filters(losses)}.")
    finish(summary)
