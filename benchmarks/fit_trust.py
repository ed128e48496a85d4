"""Fit how far a ranker's search can be trusted, and leave its networks as they are.

python benchmarks/fit_trust.py IMAGES QUESTIONS.jsonl RANKER

`autov train` fits the same weights, but needs labels, which take three times the looks. The
questions must be ones that the networks did not see. It prints the card's new `trust`, or its new
`field_trust` if every row names a `field`. The fit starts from the card's own weights.
"""

import json
import sys
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from autov_cli import metrics
from autov_cli.data.questions import read_inputs
from autov_cli.evaluation.fields import field_of, is_exact
from autov_cli.pipeline import looks, policy
from autov_cli.pipeline.extract import search_for
from autov_cli.pipeline.loaded import LoadedModels
from autov_cli.pipeline.loop import ImageRequests, Pipeline, Request
from autov_cli.pipeline.plan import ModelSetup
from autov_cli.pipeline.search import Search
from autov_cli.ranker.trust import Graded, Trust
from autov_cli.reader.layout import plain


def graded(plan, example):
    def is_right(reply):
        if example.field or not example.gold:
            return is_exact(example, reply)
        # Some data sets' answers have stray spaces, which would teach doubt of right replies.
        is_same = plain(reply) in map(plain, example.gold.answers)
        return is_same or metrics.score(reply, example.gold) == 1

    search = Search(plan)
    if example.field:
        field = field_of(example)
        yield looks.Begin(plan, field.question, field.label)
        search = search_for(plan, field, None)
    yield from policy.find(search.plan, search)
    readings = search.readings
    return Graded(readings, [is_right(each.draft.text) for each in readings], bool(example.gold))


def main(images, questions, ranker):
    setup = ModelSetup(ranker_name=ranker)
    pipeline, plan = Pipeline(LoadedModels(setup)), setup.plan_answering("auto", brief=True)
    examples, found = read_inputs(Path(images), None, questions).examples, []
    for path, own in groupby(examples, lambda each: each.path):
        requests = [Request(each.prompt, graded(plan, each)) for each in own]
        found += [each.result for each in pipeline.run([ImageRequests(path, requests)])]
    are_fields = all(each.field for each in examples)
    key = "field_trust" if are_fields else "trust"
    print(json.dumps({key: asdict(Trust(**plan.card.search[key]).fitted(found))}, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
