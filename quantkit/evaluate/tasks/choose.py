"""This module decides which task a model has."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from quantkit.core.errors import QuantkitError, UsageError, one_line
from quantkit.core.types import Feed, Outputs, rows_of
from quantkit.evaluate.tasks import answer, audio, classify, ctc, detect, embed, retrieve, segment, tag
from quantkit.evaluate.tasks.heads import with_other_heads
from quantkit.evaluate.tasks.task import Evidence, Task, TaskKind
from quantkit.files.hooks import user_callable
from quantkit.options.catalog import TaskName
from quantkit.report.figures import shape_text

# The kinds are tried in this order, which puts those with the most particular outputs first.
_KINDS: dict[str, TaskKind] = {
    "retrieve": retrieve,
    "answer": answer,
    "audio": audio,
    "detect": detect,
    "segment": segment,
    "ctc": ctc,
    "tag": tag,
    "classify": classify,
    "embed": embed,
}


def choose_task(evidence: Evidence, asked: TaskName, needs_one: bool) -> Task | None:
    """Return the task that was asked for or that the evidence shows, with the model's other heads.

    With `needs_one`, because of a gate or labels, any row of scores for each sample is taken as a classifier's.
    """
    task = _first_head(evidence, asked, needs_one)
    return task and with_other_heads(task, evidence, needs_one or asked != "auto")


def _first_head(evidence: Evidence, asked: TaskName, needs_one: bool) -> Task | None:
    """Return the task of the model's main output. Raise an error if the one that was asked for does not fit."""
    if asked == "none":
        return None
    if asked == "auto":
        for kind in _KINDS.values():
            if task := kind.recognise(evidence, False):
                return task
        return classify.assume(evidence) if needs_one else None
    if asked == "generate":
        raise QuantkitError(
            "--task generate needs a decoder with `input_ids`, `logits` and a cache, or its exported folder."
        )
    if task := _KINDS[asked].recognise(evidence, True):
        return task
    # The scores may follow an output of labels or of features.
    for name in evidence.arrays:
        if task := _KINDS[asked].recognise(evidence.starting_with(name), True):
            return task
    outputs = ", ".join(f"{name} ({shape_text(output.shape)})" for name, output in evidence.arrays.items())
    raise QuantkitError(
        f"--task {asked} cannot decode this model's outputs: {outputs}. "
        f"Decode them with --postprocess FILE.py:FUNCTION."
    )


def postprocessed_task(evidence: Evidence, asked: TaskName, spec: str) -> Task:
    """Return a task that the user's function decodes. That gets one row at a time, with a batch axis of 1."""
    if asked not in _KINDS:
        raise UsageError("--postprocess returns a task's standard form. Say which with --task.")
    function = user_callable(spec)

    def results(outputs: Outputs, feed: Feed) -> list[Any]:
        batch_size = next((len(array) for array in feed.values() if array.ndim), 1)
        rows = [outputs] if batch_size == 1 else rows_of(outputs, batch_size)
        return [function(dict(row)) for row in rows]

    @contextmanager
    def blamed() -> Iterator[None]:
        """Report an error in decoding as a fault of the user's function."""
        try:
            yield
        except (ValueError, TypeError, IndexError) as error:
            raise QuantkitError(f"{spec}: did not return the standard form of {asked}: {one_line(error)}.") from error

    with blamed():
        task = _KINDS[asked].from_standard_form(evidence, results)
    return replace(task, decode=blamed()(task.decode))
