from typing import Annotated

from typer import Option

from autov_cli.cli import options as o
from autov_cli.cli.output import say
from autov_cli.errors import InputError


def label(
    images: o.Images,
    questions: o.GoldQuestions,
    out: o.RequiredOut,
    brief: o.Brief = True,
    grade: Annotated[
        bool,
        Option(
            "--grade",
            help="Also answer from each candidate, and score the replies, as a search does.",
        ),
    ] = False,
    detail: o.Detail = "low",
    pool: o.Pool = None,
    ranker: Annotated[
        str | None, Option(help="With --detail auto: label the way that this ranker searches.")
    ] = None,
    *,
    model: o.LocalModel,
    batching: o.Batching,
) -> None:
    """Make the labels that `train` learns from: for a pool, or with --detail auto for the search.

    Example: autov label ./images --questions gold.jsonl -o labels/
    """
    from dataclasses import replace

    from autov_cli.cli.job import CommandJob, finish
    from autov_cli.cli.sources import Sources
    from autov_cli.jobs.run import read_rows
    from autov_cli.pipeline.command import Command
    from autov_cli.ranker.filters import apply_filters

    job = CommandJob(Sources([images], None, questions), out, batching)
    setup = replace(model.setup(), ranker_name=ranker)
    plan = setup.plan_labelling(detail, pool)
    if ranker and not plan.card:
        raise InputError(
            "--ranker needs --detail auto, and one that searches with this model; leave it out."
        )
    if plan.is_search and not brief:
        raise InputError("The search learns from short answers; leave out --no-brief.")
    if plan.is_search:
        policy, plan = "autov_cli.training.search_label:search_row", replace(plan, brief=True)
        fields = ("page", "turn", "box", "absent", "looks")
        finish(job.run(Command("label", setup, plan, policy, fields, uses_gold=True)))
    job.require_answers()
    policy, plan = "autov_cli.training.label:label_row", replace(plan, brief=brief)
    command = Command("label", setup, plan, policy, ("losses",), {"grade": grade}, uses_gold=True)
    # A pool learns nothing from a box, so a changed one must not cost its row.
    rows = [replace(each, place=replace(each.place, box=None)) for each in job.examples]
    summary = job.run(command, examples=rows)
    if not batching.dry_run:
        losses = [list(row["losses"].values()) for row in read_rows(out) if not row["error"]]
        say(f"{len(losses):,} labelled: {apply_filters(losses)}.")
    finish(summary)
