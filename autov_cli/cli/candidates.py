from pathlib import Path

from autov_cli.cli import options as o
from autov_cli.cli.output import printable, show
from autov_cli.zoo import DEFAULT_MODEL


def candidates(
    images: o.Images,
    question: o.Question = None,
    questions: o.Questions = None,
    out: o.RequiredOut = Path("out"),
    as_json: o.Json = False,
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
    """Draw the visual prompts: a PNG each, and a labelled sheet.png.

    Example: autov candidates chart.png "Which bar is highest?" -o out/
    """
    from autov_cli.cli.batch import Batch, finish
    from autov_cli.pipeline.plan import Lineup
    from autov_cli.pipeline.task import Task

    batch = Batch(
        images, question, questions, out, as_json, limit, shard, engine, overwrite, dry_run
    )
    lineup = Lineup(model, device=device, exact=exact)
    plan, step = lineup.plan_drawing(detail, pool), "autov_cli.pipeline.worker:candidates_step"
    task = Task("candidates", lineup, plan, step, ("boxes",))
    finish(
        batch.run(task, lambda row: show("\n".join(printable(str(out / f)) for f in row["files"])))
    )
