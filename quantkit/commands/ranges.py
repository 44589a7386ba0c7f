"""Where the ranges come from: a method on new statistics, a calibration file, or a table."""

from dataclasses import dataclass

import onnx_ir as ir

from quantkit.calibration.collect import with_responses
from quantkit.calibration.file import Calibration
from quantkit.calibration.methods import RangeMethod
from quantkit.calibration.statistics import Statistics, TensorStats
from quantkit.calibration.tables.table import Table
from quantkit.commands.inputs import method_of, open_calibration, recipe_of
from quantkit.core.errors import QuantkitError
from quantkit.core.events import note, warn
from quantkit.core.options import StaticOptions
from quantkit.data.recipe import Recipe
from quantkit.graph.fingerprint import fingerprint, semantics
from quantkit.graph.load import Source
from quantkit.graph.nodes import attribute, input_of, name_of, op, rank_of
from quantkit.graph.trained import is_trained, trained_qparams
from quantkit.quantize.job import Job
from quantkit.quantize.plan.plan import Plan


@dataclass(frozen=True)
class Ranges:
    method: RangeMethod
    # None until the data has been run.
    statistics: Statistics | None = None
    recorded: Calibration | None = None

    @property
    def method_name(self) -> str | None:
        """A table's ranges are finished, by a method that is not known."""
        return None if self.statistics is not None and self.recorded is None else self.method.name

    @property
    def recipe(self) -> Recipe | None:
        return recipe_of(self.recorded)


def open_ranges(job: Job, plan: Plan, options: StaticOptions) -> Ranges:
    stored = open_calibration(options["calibration"]) if "calibration" in options else None
    method = method_of(options, stored)
    if "range-search" in job.scheme.skip and method.name == "auto":
        method = RangeMethod("minmax")
    if isinstance(stored, Calibration):
        _require_same_model(stored, job.source)
        return Ranges(method, with_responses(stored.statistics, job.base), stored)
    if (
        job.scheme.is_static
        and not options.keys() & {"calibration", "data", "random", "reader", "dry_run"}
        and is_trained(job.base)
    ):
        if not all(map(trained_qparams, plan.measured())):
            warn("Some layers need a range that training did not record, and so compute in float. Pass --data.")
        return Ranges(method, {})
    return Ranges(method, _from_table(stored, plan, job.source.label) if stored else None)


def _require_same_model(stored: Calibration, source: Source) -> None:
    same_meaning = stored.semantics in (None, semantics(source.model))
    if stored.fingerprint != fingerprint(source.model) or not same_meaning:
        raise QuantkitError(
            f"The calibration was made for another model than {source.label}. "
            f"Run `quantkit calibrate` on this very file."
        )
    if stored.semantics is None and any(map(_changed_in_opset_13, source.model.graph.all_nodes())):
        warn(
            "This calibration file is of format 1, which does not record the opset, and the model has a Softmax whose "
            "meaning depends on it. If the model was exported again since, run `quantkit calibrate` again."
        )


def _changed_in_opset_13(node: ir.Node) -> bool:
    if op(node) not in ("Softmax", "LogSoftmax", "Hardmax"):
        return False
    return attribute(node, "axis", 1) not in (-1, (rank_of(input_of(node)) or 0) - 1)


def _from_table(table: Table, plan: Plan, label: str) -> Statistics:
    needed = [name_of(value) for value in plan.measured()]
    missing = [name for name in needed if name not in table.ranges]
    if needed and missing == needed:
        raise QuantkitError(
            f"None of the table's {len(table.ranges)} names matches a tensor that {label} needs, "
            f"such as {needed[0]!r}. Use a table made for this model."
        )
    note(
        f"The table matched {len(needed) - len(missing)} of the {len(needed)} tensors needed. "
        "It holds ranges only, so bias correction, equalisation and smoothing are skipped."
    )
    if missing:
        warn(
            f"The table has no range for {len(missing)} of the tensors, such as {missing[0]!r}; "
            "the nodes around them get no static grid."
        )
    return {name: TensorStats.of_range(*bounds) for name, bounds in table.ranges.items()}
