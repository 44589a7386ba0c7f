"""This module gathers what was measured of each model of a folder into a row for it."""

from collections.abc import Mapping
from dataclasses import replace

from quantkit.core.events import warn
from quantkit.data.dataset import Dataset
from quantkit.evaluate.speed import can_be_timed
from quantkit.report.parts import slower_text
from quantkit.report.verdict import Basis, Check, PartAccuracy, PartRow, Sides
from quantkit.workloads.race import Lap
from quantkit.workloads.workload import OpenPart, Workload


def part_rows(
    workload: Workload, samples: Dataset, open_part: OpenPart, sizes: Mapping[str, int], check: Check, lap: Lap | None
) -> list[PartRow]:
    """Return a row for each part, or none for a model of one file. `sizes` are those of the quantized parts."""
    parts = workload.bundle.parts
    if len(parts) < 2:
        return []
    if check.kind in (Basis.REAL, Basis.SAMPLED):
        accuracies = workload.part_accuracies(check, samples, open_part)
    else:
        accuracies = dict.fromkeys(parts, PartAccuracy("not measured"))
    unchecked = [name for name, accuracy in accuracies.items() if accuracy.basis == "not checked"]
    if unchecked:
        warn(f"No sample of the check ran {', '.join(unchecked)}, so its accuracy is unknown. Record more calls.")
    rows = []
    for name, part in parts.items():
        row = PartRow(name, Sides(part.size, sizes[name]), accuracies[name])
        if lap and name in lap.part_ms and can_be_timed(lap.part_ms[name]):
            speedup = lap.part_speedups.get(name)
            row = replace(row, speedup=speedup, ms=lap.part_ms[name], slower=name in lap.slower_parts)
        rows.append(row)
    return rows


def warn_of_slower_parts(lap: Lap | None, advice: str) -> None:
    """Warn of each model of a folder that is slower than its float original, whatever the whole has gained."""
    if lap:
        for name in lap.slower_parts:
            warn(f"{slower_text(name, lap.part_speedups[name])} on this machine. {advice}")
