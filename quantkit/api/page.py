"""Gathering what the HTML report shows beyond a command's own report."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from quantkit.api.inputs import writable
from quantkit.api.verify import UNGATED_SAMPLES, Reference
from quantkit.core.atomic import write_bytes
from quantkit.core.errors import UsageError
from quantkit.core.events import messages_so_far
from quantkit.core.types import Report
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.images import to_picture
from quantkit.data.recipe import image_input
from quantkit.graph.load import Source
from quantkit.graph.nodes import input_specs
from quantkit.graph.prepare import prepared
from quantkit.graph.simplify import simplify
from quantkit.measure.latency import machine, summarise, time_in_turns
from quantkit.measure.layers import layer_errors
from quantkit.page.document import render_page
from quantkit.runtime.models import open_session

_PICTURES, _PICTURE_SIDE = 6, 240
_TIMED_RUNS = 15


def page_path(options: Mapping[str, Any], *others: object) -> Path | None:
    page = None if options.get("dry_run") else writable(options.get("html"), options, *others)
    if page and any(isinstance(other, str | Path) and Path(other).absolute() == page.absolute() for other in others):
        raise UsageError(f"{page}: is both the model and the --html page. Give each its own name.")
    return page


def errors_by_layer(source: Source, quantized: ir.Model, reference: Reference) -> list[Report]:
    original = prepared(source.model)
    simplify(original)
    some = [feed for _, feed in feeds(reference.dataset.spread(UNGATED_SAMPLES).samples)]
    return layer_errors(original, quantized, some, reference.runtime)


def write_page(
    path: Path, report: Report, source: Source, quantized: ir.Model, reference: Reference, shown: Dataset | None = None
) -> None:
    extras: Report = {"machine": machine(), "speed": None, "layers": report.get("layers") or []}
    if report["check"]["kind"] != "load":
        feed = reference.first()[1]
        calls = [
            [open_session(model, reference.runtime, source.label).bound(feed)] for model in (source.model, quantized)
        ]
        extras["speed"] = summarise(time_in_turns(calls, _TIMED_RUNS, warmup=2), [1, 1])
        del calls
    if reference.dataset.real and not extras["layers"]:
        extras["layers"] = errors_by_layer(source, quantized, reference)
    dataset = shown if shown and shown.recipe else reference.dataset
    extras |= {"pictures": _pictures(source, dataset), "preprocessing": dataset.recipe and dataset.recipe.describe()}
    write_bytes(path, render_page(report | extras | {"warnings": messages_so_far("warning")}).encode(errors="replace"))


def _pictures(source: Source, dataset: Dataset) -> list[tuple[str, bytes]]:
    if dataset.recipe is None:
        return []
    name, pictures = image_input(input_specs(source.model)).name, []
    for sample, feed in feeds(dataset.spread(_PICTURES).samples):
        picture, content = (
            to_picture(feed[name][0] if feed[name].ndim == 4 else feed[name], dataset.recipe),
            io.BytesIO(),
        )
        picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        picture.save(content, "JPEG", quality=85)
        pictures.append((sample.names[0], content.getvalue()))
    return pictures
