"""What to look at next, and when to answer. No model runs here, so `eval` can replay it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from autov_cli.errors import AutoVError
from autov_cli.pipeline import looks
from autov_cli.pipeline.looks import Steps
from autov_cli.pipeline.overviews import overviews
from autov_cli.pipeline.places import Place
from autov_cli.pipeline.plan import Plan
from autov_cli.pipeline.results import Answer, Ranking, VisualPrompt
from autov_cli.pipeline.search import SURE, Search
from autov_cli.pipeline.wording import choice_in, has_instruction, says
from autov_cli.ranker.drafts import with_drafts
from autov_cli.types import FOUND, ORIGINAL, Candidate, Reply, Sheet

_DRAWN_PAGES = 8
_POINTS_NOWHERE = -2  # in log-odds: a needless zoom harms less than a search that was left out


class NoChoiceError(AutoVError):
    """An endpoint's reply names none of the choices."""


@dataclass(frozen=True)
class Choice:
    plan: Plan
    name: str
    winner: Candidate
    scores: dict[str, float] = field(default_factory=dict)
    reply: Reply | None = None  # the winner's draft, and in the end its answer
    search: Search | None = None
    chance: float = 0  # that the reply is right, where a search has vouched for it
    probabilities: dict[str, float] | None = None  # of each of the plan's choices


def draw(plan: Plan, question: str) -> Steps[tuple[list[VisualPrompt], Choice | None]]:
    """The candidates, and the choice among them if there is a ranker."""
    choice: Choice | None
    if plan.is_search:
        choice = yield from find(plan, search := Search(plan))
        pages = [place for place in search.places if not place.candidate.box]
        unlikely = sorted(pages, key=lambda each: -each.chance - each.belief)[_DRAWN_PAGES:]
        named = {each.name: each.candidate for each in search.places if each not in unlikely}
        if len(named) == 1 and (lead := search.next_lead()):  # there is always something to compare
            named[f"{FOUND}-1"] = lead.candidate
    else:
        sheet = yield from find_sheet(plan)
        choice = (yield from choose(plan, sheet)) if plan.card else None
        named = {each.name: each for each in (yield looks.Propose(plan, plan.pool, sheet))}
    drawn = yield looks.Draw(plan, tuple(named.values()))
    return [replace(each, name=name) for name, each in zip(named, drawn, strict=True)], choice


def rank(plan: Plan, question: str, with_images: bool = True) -> Steps[Ranking]:
    choice = (
        yield from find(plan) if plan.is_search else choose(plan, (yield from find_sheet(plan)))
    )
    return (yield from _ranking(choice, with_images))


def ask(plan: Plan, question: str, with_images: bool = True) -> Steps[Answer]:
    choice = yield from answer(plan, question)
    ranking = yield from _ranking(choice, with_images)
    cost = yield looks.Count(plan)
    assert choice.reply
    return Answer(
        **vars(ranking),
        answer=choice.reply.text,
        truncated=choice.reply.truncated,
        confidence=choice.reply.confidence,
        check=choice.chance < SURE,
        detail=choice.plan.answer_detail,
        image_tokens=cost.image_tokens,
        usage=choice.reply.usage,
        tokens=choice.reply.tokens,
        probabilities=choice.probabilities,
    )


def answer(plan: Plan, question: str) -> Steps[Choice]:
    if not plan.is_search:
        return (yield from answer_from_pool(plan, question, (yield from find_sheet(plan))))
    choice = yield from find(plan, Search(plan) if plan.choices else None)
    if search := choice.search:
        # A short draft can be right from print that is too small for a whole sentence to copy.
        is_short = plan.brief or plan.choices or has_instruction(question)
        if not (is_short or choice.winner.box or search.best.detail != "low"):
            choice = _chosen(plan, search, (yield from search.closer_than(search.best)))
        return (yield from reply_from_winner(question, choice))
    assert plan.whole
    return (yield from answer_from_pool(plan.whole, question, choice.winner.sheet))


def find(plan: Plan, search: Search | None = None) -> Steps[Choice]:
    """Without a `search` to run, a question about the whole picture gets the first page."""
    numbers = yield looks.ListPages(plan)
    first = yield from overviews(plan, numbers[:1])
    if not search and first[0].sight.points < _POINTS_NOWHERE:
        return Choice(plan, ORIGINAL, first[0].candidate)
    search = search or Search(plan)
    every = first if len(numbers) == 1 else (yield from overviews(plan, numbers))
    yield from search.run(every, len(numbers))
    return _chosen(plan, search, search.best)


def _chosen(plan: Plan, search: Search, best: Place) -> Choice:
    scores = {place.name: place.chance for place in search.places}
    plan = plan if plan.transferred else replace(plan, answer_detail=best.detail)
    chance = best.chance / (1 + best.evidence.repunctuated)  # too rare a slip to fit a weight on
    return Choice(plan, best.name, best.candidate, scores, best.draft, search, chance)


def find_sheet(plan: Plan) -> Steps[Sheet]:
    """The page and the turn for a pool. The plain image of a single page stays as it is."""
    numbers = yield looks.ListPages(plan)
    if len(numbers) == 1 and not plan.turns_pages:
        return Sheet(numbers[0])
    if not plan.finder:
        return (yield from _surest_page(plan, numbers))
    if len(numbers) == 1:
        (overview,) = yield from overviews(plan.finder, numbers)
        return overview.candidate.sheet
    return (yield from find(plan.finder)).winner.sheet


def answer_from_pool(plan: Plan, question: str, sheet: Sheet) -> Steps[Choice]:
    """From the best candidate of a pool."""
    choice = yield from choose(plan, sheet)
    draft = choice.reply
    if plan.closer and plan.card and (price := plan.card.high_price) is not None:
        (gain,) = yield looks.ExpectGain(plan, (Candidate(ORIGINAL, sheet=sheet),))
        if gain > price:
            (draft,) = yield looks.Draft(plan, (choice.winner,))
            gain *= 1 - draft.confidence
        if gain > price:
            return (yield from answer_from_pool(plan.closer, question, sheet))
    return (yield from reply_from_winner(question, replace(choice, reply=draft)))


def reply_from_winner(question: str, choice: Choice) -> Steps[Choice]:
    """The reply from the winner. A draft's chance passes to it only if the two say the same."""
    plan, draft, weights = choice.plan, choice.reply, None
    if plan.choices:
        reply, weights = yield from _weighed(plan, choice.winner)
        agrees = bool(draft and choice_in(draft.text, plan.choices) == reply.text)
    else:
        own_draft = None if plan.transferred else draft
        reply = yield from respond(plan, question, choice.winner, own_draft)
        agrees = bool(draft and says(reply.text, draft.text, question))
    chance = min([choice.chance, *([max(weights.values())] if weights else [])])
    chance *= agrees and not reply.truncated
    return replace(choice, reply=reply, chance=chance, probabilities=weights)


def choose(plan: Plan, sheet: Sheet) -> Steps[Choice]:
    candidates: Sequence[Candidate] = yield looks.Propose(plan, plan.pool, sheet)
    if len(candidates) == 1:
        return Choice(plan, candidates[0].name, candidates[0])
    assert plan.card
    scores = dict(zip(plan.pool, (yield looks.Score(plan, tuple(candidates))), strict=True))
    drafts: dict[str, Reply] = {}
    if plan.compares_drafts:
        drafts = dict(zip(plan.pool, (yield looks.Draft(plan, tuple(candidates))), strict=True))
        scores = with_drafts(scores, drafts)
    best = plan.card.winner(scores)
    return Choice(plan, best, candidates[plan.pool.index(best)], scores, drafts.get(best))


def respond(plan: Plan, question: str, candidate: Candidate, draft: Reply | None) -> Steps[Reply]:
    """The draft serves if a short answer was asked for, and it was not cut early."""
    is_whole = draft and (not draft.truncated or draft.length == plan.max_new_tokens)
    if draft and is_whole and not plan.has_history and (plan.brief or has_instruction(question)):
        return draft
    replies: list[Reply] = yield looks.Respond(plan, (candidate,))
    return replies[0]


def _weighed(plan: Plan, candidate: Candidate) -> Steps[tuple[Reply, dict[str, float] | None]]:
    (found,) = yield looks.Weigh(plan, (candidate,))
    if not isinstance(found, Reply):
        weights = dict(zip(plan.choices, found, strict=True))
        return Reply(max(weights, key=weights.__getitem__), False, max(found)), weights
    if not (named := choice_in(found.text, plan.choices)):
        raise NoChoiceError(f"The model's reply names none of the choices: {found.text[:100]!r}.")
    return replace(found, text=named, truncated=False), None


def _surest_page(plan: Plan, numbers: Sequence[int]) -> Steps[Sheet]:
    """For a ranker that cannot search: the page from which the model's draft is surest."""
    sureness = {}
    for sheet in map(Sheet, numbers):
        (draft,) = yield looks.Draft(plan, (Candidate(ORIGINAL, sheet=sheet),))
        sureness[sheet] = (draft.confidence or 0) ** (1 / max(1, draft.length))
    return max(sureness, key=sureness.__getitem__)


def _ranking(choice: Choice, with_images: bool = True) -> Steps[Ranking]:
    winner = choice.winner
    images = (yield looks.Draw(choice.plan, (winner,)))[0].images if with_images else ()
    return Ranking(choice.name, choice.scores, images, *winner.sheet, winner.box_on_page)
