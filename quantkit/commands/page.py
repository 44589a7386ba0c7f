"""Gathering what the HTML report shows beyond a command's own result."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir
from PIL import Image

from quantkit.core.events import messages_so_far
from quantkit.core.types import Sample
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.images import to_picture
from quantkit.evaluate.comparison import ChangedSample, Comparison
from quantkit.evaluate.evaluator import UNGATED_SAMPLES, Evaluator
from quantkit.evaluate.latency import machine
from quantkit.evaluate.layer_errors import layer_errors
from quantkit.evaluate.runners import QUANTIZED_LABEL, open_runner
from quantkit.evaluate.speed import speed_against_float
from quantkit.evaluate.tasks.audio import Clip
from quantkit.evaluate.tasks.box_layouts import image_size
from quantkit.evaluate.tasks.boxes import Boxes
from quantkit.evaluate.tasks.pictures import as_jpeg, as_sound, drawn_on
from quantkit.evaluate.tasks.segment import Mask
from quantkit.passes.prepare.prepare import prepared, simplify
from quantkit.report.models import Compared, LayerError, Quantized
from quantkit.report.page.content import Page, SideBySide, Sound
from quantkit.report.page.document import render_page
from quantkit.report.verdict import Sides
from quantkit.workloads.workload import Workload

_PICTURES = 6


def errors_by_layer(workload: Workload, quantized: Mapping[str, ir.Model], samples: Dataset) -> list[LayerError]:
    beginnings = replace(samples, samples=[each for each in samples.samples if not each.is_continuation])
    fed = workload.part_feeds(beginnings.subsample(UNGATED_SAMPLES), cache(workload.open_float))
    errors = []
    for name in (name for name in fed if name in quantized):
        original = prepared(workload.bundle.parts[name].model)
        simplify(original)
        some = [feed for _, feed in feeds(fed[name].subsample(UNGATED_SAMPLES).samples)]
        errors += layer_errors(original, quantized[name], some, workload.runtime)
    return errors


def page_bytes(
    result: Quantized | Compared,
    workload: Workload,
    models: Mapping[str, ir.Model],
    evaluator: Evaluator,
    comparison: Comparison | None,
    shown: Dataset | None = None,
) -> bytes:
    speed = result.verdict.speed
    layers = (result.layers if isinstance(result, Compared) else None) or []
    if speed is None and comparison is not None:
        runner = workload.runner(lambda name: open_runner(models[name], workload.runtime, QUANTIZED_LABEL))
        speed = speed_against_float(evaluator.reference, runner)
    if evaluator.dataset.real and not layers:
        layers = errors_by_layer(workload, models, evaluator.dataset)
    dataset = shown if shown and shown.recipe else evaluator.dataset
    samples = dataset.subsample(_PICTURES).samples if dataset.recipe else ()
    pictures = [(each.names[0], as_jpeg(picture)) for each in samples if (picture := _picture(dataset, each, 0))]
    changes = [_side_by_side(each, evaluator) for each in comparison.changed] if comparison and evaluator.task else []
    steps = dataset.recipe.describe() if dataset.recipe else None
    page = Page(result, machine(), messages_so_far("warning"), speed, layers, changes, pictures, steps)
    return render_page(page).encode(errors="replace")


def _picture(dataset: Dataset, sample: Sample, row: int) -> Image.Image | None:
    if dataset.recipe is None or (feed := sample.load()) is None:
        return None
    pixels = max(feed.values(), key=lambda array: (array.ndim, array.size))
    return to_picture(pixels[row] if pixels.ndim == 4 else pixels, dataset.recipe)


def _side_by_side(changed: ChangedSample, evaluator: Evaluator) -> SideBySide:
    assert evaluator.task is not None
    dataset, answers = evaluator.dataset, (changed.answers.float, changed.answers.quantized)
    picture = _picture(dataset, changed.sample, changed.row)
    text = " | ".join(dataset.texts.texts.get(changed.name, ())) if dataset.texts else ""
    if isinstance(answers[0], Clip):
        peak = float(np.abs(answers[0].sound).max(initial=0))
        apart = f"{changed.change:.2f} dB apart"
        return SideBySide(changed.name, apart, None, Sides(*(as_sound(each, peak) for each in answers)))
    if isinstance(answers[0], Boxes | Mask):
        size = image_size(changed.sample.load() or {})
        backdrop = picture or Image.new("RGB", size[::-1], "gray")
        drawn = (drawn_on(backdrop, own, other, evaluator.class_names) for own, other in (answers, answers[::-1]))
        legend = "Red boxes are in one answer only." if isinstance(answers[0], Boxes) else text
        return SideBySide(changed.name, legend, None, Sides(*map(as_jpeg, drawn)))
    words = answers if evaluator.task.describe else ("", f"cosine {1 - changed.change:.4f}")
    return SideBySide(changed.name, text, as_jpeg(picture) if picture else None, Sides[str | bytes | Sound](*words))
