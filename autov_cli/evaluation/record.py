"""Take every look that a policy could ask for, once, so that any policy can be replayed."""

from dataclasses import asdict
from typing import Any

from autov_cli.candidates import find_maker, shown_names
from autov_cli.evaluation.fields import field_of
from autov_cli.pipeline import looks, policy
from autov_cli.pipeline.extract import read_field
from autov_cli.pipeline.looks import Steps
from autov_cli.pipeline.plan import Plan
from autov_cli.ranker import features
from autov_cli.types import ORIGINAL, WIDE, Candidate, Example, Outcome, Reply, Sheet, turned


def stock_row(plan: Plan, example: Example) -> Steps[Outcome]:
    """The stock model takes one image, so it is given a file's first page."""
    first, *_ = yield looks.ListPages(plan)
    return (yield from _record(plan, example, Sheet(first)))


def pool_row(plan: Plan, example: Example) -> Steps[Outcome]:
    return (yield from _record(plan, example, (yield from policy.find_sheet(plan))))


def auto_row(plan: Plan, example: Example) -> Steps[Outcome]:
    """The search as `ask` runs it. Then, at no charge, a draft from each place that has none."""
    if example.field:
        _, read = yield from read_field(plan, field_of(example), None, [])
        answer: dict[str, Any] = {
            "name": "field",
            "reply": read.text,
            "truncated": False,
            "chance": read.confidence,
        }
        answer |= {
            "page": read.page,
            "turn": read.turn,
            "box": read.box and turned(read.box, read.turn),
        }
        return Outcome({"answer": answer, "cost": asdict((yield looks.Count(plan))), "places": []})
    choice = yield from policy.answer(plan, example.prompt)
    cost = yield looks.Count(plan)
    assert choice.reply
    places = []
    if (search := choice.search) and plan.brief and not plan.transferred:
        yield from search.draft([each for each in search.places if not each.readings])
        places = [
            _shown(each.name, each.candidate, each.draft)
            | {"score": each.sight.score, "belief": each.belief}
            for each in search.places
        ]
    answer = _shown(choice.name, choice.winner, choice.reply) | {"chance": choice.chance}
    return Outcome({"answer": answer, "cost": asdict(cost), "places": places})


def _shown(name: str, candidate: Candidate, reply: Reply) -> dict[str, Any]:
    said = {"reply": reply.text, "truncated": reply.truncated, "confidence": reply.confidence}
    return {"name": name, **candidate.sheet._asdict(), "box": candidate.box, **said}


def _record(plan: Plan, example: Example, sheet: Sheet) -> Steps[Outcome]:
    """Costs are kept by part, so that a strategy can be charged for the parts that it needs.

    `parts` has the image tokens and the seconds of `find` (the page and its turn), `look` (the
    plain image through the ranking model's tower), `read` (through all of the answering model),
    `locate`, and for each candidate `draw NAME` (its own tile, for ranking), `draft NAME` and
    `answer NAME`.
    """
    parts: dict[str, Any] = {}
    spent, plain = looks.Cost(0, 0), Candidate(ORIGINAL, sheet=sheet)

    def charge(part: str) -> Steps[None]:
        nonlocal spent
        before, spent = spent, (yield looks.Count(plan))
        tokens, seconds = spent.image_tokens - before.image_tokens, spent.seconds - before.seconds
        parts[part] = {"tokens": tokens, "seconds": round(seconds, 4)}

    yield from charge("find")
    ranks = len(plan.pool) > 1
    if ranks or not plan.transferred:
        yield looks.Encode(plan, (plain,))
        yield from charge("look")
    yield looks.Read(plan, (plain,))
    yield from charge("read")
    yield looks.Propose(plan, (), sheet)
    yield from charge("locate")
    trials, needs = {}, {name: _needs(plan, name) for name in plan.pool}
    for name in sorted(plan.pool, key=lambda name: len(needs[name])):
        (candidate,) = yield looks.Propose(plan, (name,), sheet)
        if ranks:
            yield looks.Encode(plan, (candidate,))
        yield from charge(f"draw {name}")
        draft = None
        if ranks and not plan.transferred:
            (draft,) = yield looks.Draft(plan, (candidate,))
            yield from charge(f"draft {name}")
        reply = yield from policy.respond(plan, example.prompt, candidate, draft)
        yield from charge(f"answer {name}")
        trials[name] = {
            "reply": reply.text,
            "truncated": reply.truncated,
            "confidence": reply.confidence,
            "draft": draft and asdict(draft),
            "is_draft": reply is draft,
            "box": candidate.box,
            "needs": needs[name],
        }
    found = (
        (yield looks.Describe(plan, (yield looks.Propose(plan, plan.pool, sheet))))
        if ranks
        else None
    )
    files = features.as_file(plan.pool, found) if found else {}
    return Outcome({"trials": trials, "parts": parts, **sheet._asdict()}, files)


def _needs(plan: Plan, name: str) -> list[str]:
    """The candidates whose tiles are encoded to place and to show this one."""
    helps = [WIDE] * (find_maker(name).looks_again and plan.detail == "low")
    return [each for each in dict.fromkeys(helps + shown_names(name)) if each != ORIGINAL]
