"""Which task a model has."""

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

# In the order in which they are tried: the ones with the most particular outputs first.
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
    """Where a gate or labels need a task, one row of scores a sample is taken as a classifier's."""
    task = _first_head(evidence, asked, needs_one)
    return task and with_other_heads(task, evidence, needs_one or asked != "auto")


def _first_head(evidence: Evidence, asked: TaskName, needs_one: bool) -> Task | None:
    if asked == "none":
        return None
    if asked == "auto":
        found = next(filter(None, (kind.recognise(evidence, False) for kind in _KINDS.values())), None)
        return found or (classify.assume(evidence) if needs_one else None)
    if asked == "generate":
        raise QuantkitError(
            "--task generate needs a decoder with `input_ids`, `logits` and a cache, or its exported folder."
        )
    if task := _KINDS[asked].recognise(evidence, True):
        return task
    for name in evidence.arrays:  # scores may follow an output of labels or of features
        if task := _KINDS[asked].recognise(evidence.starting_with(name), True):
            return task
    outputs = ", ".join(f"{name} ({shape_text(each.shape)})" for name, each in evidence.arrays.items())
    raise QuantkitError(
        f"--task {asked} cannot decode this model's outputs: {outputs}. "
        f"Decode them with --postprocess FILE.py:FUNCTION."
    )


def postprocessed_task(evidence: Evidence, asked: TaskName, spec: str) -> Task:
    """The user's function gets one sample's outputs at a time, each with a batch axis of 1."""
    if asked not in _KINDS:
        raise UsageError("--postprocess returns a task's standard form. Say which with --task.")
    function = user_callable(spec)

    def results(outputs: Outputs, feed: Feed) -> list[Any]:
        rows = next((len(array) for array in feed.values() if array.ndim), 1)
        return [function(dict(each)) for each in ([outputs] if rows == 1 else rows_of(outputs, rows))]

    @contextmanager
    def blamed() -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, IndexError) as error:
            raise QuantkitError(f"{spec}: did not return the standard form of {asked}: {one_line(error)}.") from error

    with blamed():
        task = _KINDS[asked].from_standard_form(evidence, results)
    return replace(task, decode=blamed()(task.decode))
