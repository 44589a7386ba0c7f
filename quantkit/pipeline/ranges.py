"""The activations' ranges come from a method on new statistics, from a calibration file, or from a table."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePosixPath

import onnx_ir as ir

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.plan import Plan
from quantkit.calibration.collect import with_responses
from quantkit.calibration.file import Calibration, tensor_name
from quantkit.calibration.methods import RangeMethod
from quantkit.calibration.statistics import Statistics, TensorStats
from quantkit.calibration.tables.table import Table
from quantkit.core.errors import QuantkitError
from quantkit.core.events import note, warn
from quantkit.data.preprocessing import Preprocessing
from quantkit.graph.fingerprint import fingerprint, joined_hash, semantics
from quantkit.graph.nodes import all_values, attribute, input_of, name_of, op, rank_of
from quantkit.graph.trained import trained_qparams
from quantkit.passes.prepare.prepare import prepared
from quantkit.report.figures import counted
from quantkit.workloads.bundle import Bundle


@dataclass(frozen=True)
class Ranges:
    """This says where a run gets its ranges from."""

    method: RangeMethod
    # This is None where they are to come from the data.
    stored: Calibration | Table | None = None
    # This says whether there is no data either, so that only the scales from training are known.
    only_trained: bool = False

    @property
    def method_name(self) -> str | None:
        """Return the method's name, or None where a table or training chose the ranges by an unknown one."""
        return None if isinstance(self.stored, Table) or self.only_trained else self.method.name

    @property
    def calibration(self) -> Calibration | None:
        return self.stored if isinstance(self.stored, Calibration) else None

    @property
    def are_from_real_data(self) -> bool:
        """Return whether they were stored from real samples, so that synthetic inputs may well lie outside them."""
        return self.stored is not None and (self.calibration is None or self.calibration.real_data)

    @property
    def preprocessing(self) -> Preprocessing | None:
        return preprocessing_of(self.calibration)

    def statistics_for(self, part: str, context: ModelContext, plan: Plan) -> Statistics | None:
        """Return the part's stored statistics, or None where the data has to be run to get them."""
        if isinstance(self.stored, Calibration):
            return with_responses(self.stored.statistics_of(part), context.base)
        if self.stored:
            return _from_table(self.stored, plan, context.source.label)
        if not self.only_trained:
            return None
        if not all(map(trained_qparams, plan.measured())):
            warn("Some layers need a range that training did not record, and so compute in float. Pass --data.")
        return {}


def preprocessing_of(recorded: Calibration | None) -> Preprocessing | None:
    """Return the preprocessing that a calibration file records, if it records any."""
    return Preprocessing.from_json(recorded.preprocessing) if recorded and recorded.preprocessing else None


def require_same_model(stored: Calibration, bundle: Bundle) -> None:
    """Refuse a calibration file that was made for another model."""
    models = [part.model for part in bundle.parts.values()]
    same_meaning = stored.semantics in (None, joined_hash(map(semantics, models)))
    if stored.fingerprint != joined_hash(map(fingerprint, models)) or not same_meaning:
        raise QuantkitError(
            f"The calibration was made for another model than {bundle.label}. "
            f"Run `quantkit calibrate` on this very file."
        )
    if stored.semantics is None and any(map(_changed_in_opset_13, models[0].graph.all_nodes())):
        warn(
            "This calibration file is of format 1, which does not record the opset, and the model has a Softmax whose "
            "meaning depends on it. If the model was exported again since, run `quantkit calibrate` again."
        )


def with_tensors_by_path(stored: Calibration, bundle: Bundle) -> Calibration:
    """Migrate a file of quantkit 0.2.0, which stored the tensors of models with one file name under that name alone.

    Where such models share a tensor's name too, the file does not say whose statistics it kept, so none gets them.
    """

    @cache
    def tensors_of(part: str) -> set[str]:
        return set(map(name_of, all_values(prepared(bundle.parts[part].model))))

    statistics = dict(stored.statistics)
    lost = 0
    for key, stats in stored.statistics.items():
        file_name, _, tensor = key.partition(":")
        namesakes = [part for part in stored.parts if PurePosixPath(part).name == file_name]
        if len(namesakes) < 2 or file_name in stored.parts:
            continue
        owners = [part for part in namesakes if part in bundle.parts and tensor in tensors_of(part)]
        if len(owners) == 1:
            statistics[tensor_name(owners[0], tensor, stored.parts)] = stats
        else:
            lost += len(owners)
    if lost:
        warn(
            f"The calibration file lacks the ranges of {counted(lost, 'tensor')}, whose names recur in models of one "
            "file name, so the layers around them are not calibrated. Run `quantkit calibrate` again."
        )
    return replace(stored, statistics=statistics)


def _changed_in_opset_13(node: ir.Node) -> bool:
    """Return whether this is a softmax over another axis than the last, which opset 13 gave a new meaning."""
    if op(node) not in ("Softmax", "LogSoftmax", "Hardmax"):
        return False
    last_axis = (rank_of(input_of(node)) or 0) - 1
    return attribute(node, "axis", 1) not in (-1, last_axis)


def _from_table(table: Table, plan: Plan, label: str) -> Statistics:
    """Return statistics that hold only the table's ranges, and say how well its names match the model."""
    needed = [name_of(value) for value in plan.measured()]
    missing = [name for name in needed if name not in table.ranges]
    if needed and missing == needed:
        raise QuantkitError(
            f"None of the table's {len(table.ranges)} names matches a tensor that {label} needs, "
            f"such as {needed[0]!r}. Use a table made for this model."
        )
    note(
        f"The table matched {len(needed) - len(missing)} of the {len(needed)} tensors needed. "
        "It holds ranges only, so bias correction, equalization and smoothing are skipped."
    )
    if missing:
        warn(
            f"The table has no range for {len(missing)} of the tensors, such as {missing[0]!r}; "
            "the nodes around them are not quantized statically."
        )
    return {name: TensorStats.of_range(*bounds) for name, bounds in table.ranges.items()}
