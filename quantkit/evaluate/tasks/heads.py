"""This module finds the further heads of a model that gives several answers, such as an intent and its slots."""

import math
from dataclasses import replace

from quantkit.evaluate.tasks import classify, ctc, embed, segment, tag
from quantkit.evaluate.tasks.statistics import are_probabilities
from quantkit.evaluate.tasks.task import Evidence, Task

# A row of scores that is wider than this, and in which none stands out, is more likely a vector of features.
_WIDEST_UNSURE_HEAD = 64


def with_other_heads(task: Task, evidence: Evidence, is_needed: bool) -> Task:
    """Add a task for each other output that gives answers of its own.

    `is_needed` says that a gate or --task wants classes, so that a row of scores need not prove to be a classifier's.
    """
    if not task.outputs:
        return task
    others = (name for name in evidence.arrays if name not in task.outputs)
    heads = (_head_of(name, task, evidence, is_needed) for name in others)
    return replace(task, other_heads=tuple(filter(None, heads)))


def _head_of(name: str, first: Task, evidence: Evidence, is_needed: bool) -> Task | None:
    """Return the task of one further output, or None if it gives no answers. `first` is the main head."""
    own = evidence.narrowed_to(name)
    if vectors := embed.recognise(own, False):
        # The features of a model that has another job are no answers.
        return vectors if first.name == "embed" else None
    for recognise in (segment.recognise, ctc.recognise, tag.recognise):
        if head := recognise(own, False):
            return head
    if first.name != "classify":
        head = classify.recognise(own, asked=False)
        return head if head and _could_be_scores(own, name) else None
    # A further head need not show a sign of being a classifier's that the first head does not show either.
    first_name = first.outputs[0]
    of_first = evidence.narrowed_to(first_name)
    is_narrow = math.prod(own.arrays[name].shape[1:]) <= _WIDEST_UNSURE_HEAD
    may_be_unsure = is_needed and (is_narrow or not classify.recognise(of_first, asked=False))
    head = classify.recognise(own, asked=may_be_unsure)
    if head and (_could_be_scores(own, name) or not _could_be_scores(of_first, first_name)):
        return head
    return None


def _could_be_scores(evidence: Evidence, name: str) -> bool:
    """Return whether an output is probabilities or has negative values, as boxes and ReLU features have not."""
    rows = evidence.rows(name, 1)
    return bool(rows.min() < 0) or are_probabilities(rows)
