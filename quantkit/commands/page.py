"""This module gathers what the HTML report shows beyond a command's own result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir
from PIL import Image

from quantkit.core.events import messages_so_far
from quantkit.core.types import Sample
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.images import to_picture
from quantkit.data.labels import class_folders
from quantkit.evaluate.comparison import ChangedSample, Comparison
from quantkit.evaluate.evaluator import UNGATED_SAMPLES, Evaluator
from quantkit.evaluate.float16 import computes_in_float16, with_float16_rounding
from quantkit.evaluate.latency import machine
from quantkit.evaluate.layer_errors import layer_errors
from quantkit.evaluate.parts import PartsComparison, PartsEvaluator
from quantkit.evaluate.runners import QUANTIZED_LABEL, open_runner
from quantkit.evaluate.speed import speed_against_float
from quantkit.evaluate.tasks.audio import Clip
from quantkit.evaluate.tasks.box_layouts import image_size
from quantkit.evaluate.tasks.boxes import Boxes
from quantkit.evaluate.tasks.classify import as_guesses, class_name
from quantkit.evaluate.tasks.pictures import BOX_LEGEND, DRAWN_SIDE, MASK_LEGEND, as_jpeg, as_sound, drawn_on
from quantkit.evaluate.tasks.segment import Mask
from quantkit.evaluate.tasks.task import LabelKind
from quantkit.passes.prepare.prepare import prepared, simplify
from quantkit.report.models import Compared, LayerError, Quantized
from quantkit.report.page.content import Page, SideBySide
from quantkit.report.page.document import render_page
from quantkit.report.verdict import Sides
from quantkit.runtime.providers import CPU
from quantkit.workloads.workload import Workload

_CHANGES_OF_A_PART = 2  # Three models then fill as much of the page as one does.
_PICTURES = 6  # A few inputs are enough to show a wrong crop or colour order.
_HOW_TO_NAME = "With --class-names, the classes are shown by name."


def errors_by_layer(workload: Workload, quantized: Mapping[str, ir.Model], samples: Dataset) -> list[LayerError]:
    """Measure each layer's own and accumulated SQNR against the float model, on a few of the samples."""
    # A later piece of a long text cannot run without the pieces before it.
    beginnings = replace(samples, samples=[sample for sample in samples.samples if not sample.is_continuation])
    part_datasets = workload.part_feeds(beginnings.subsample(UNGATED_SAMPLES), cache(workload.open_float))
    errors = []
    for name, dataset in part_datasets.items():
        if name not in quantized:
            continue
        original = prepared(workload.bundle.parts[name].model)
        simplify(original)
        inputs = [feed for _, feed in feeds(dataset.subsample(UNGATED_SAMPLES).samples)]
        model = quantized[name]
        if workload.runtime.provider == CPU and computes_in_float16(model):
            model = with_float16_rounding(model)
        errors += layer_errors(original, model, inputs, workload.runtime)
    return errors


def page_bytes(
    result: Quantized | Compared,
    workload: Workload,
    models: Mapping[str, ir.Model],
    evaluator: Evaluator,
    comparison: Comparison | None,
    shown: Dataset | None = None,
) -> bytes:
    """Render the page, measuring speed and layer errors if the result lacks them. `shown` gives the pictures."""
    speed = result.verdict.speed
    layers = result.layers if isinstance(result, Compared) else None
    open_quantized = cache(lambda name: open_runner(models[name], workload.runtime, QUANTIZED_LABEL))
    if speed is None and comparison is not None:
        speed = speed_against_float(evaluator.reference, workload.runner(open_quantized))
    continuations = workload.continuations(open_quantized, evaluator.dataset) if comparison else []
    open_quantized.cache_clear()
    if evaluator.dataset.real and not layers:
        layers = errors_by_layer(workload, models, evaluator.dataset)
    dataset = shown if shown and shown.preprocessing else evaluator.dataset
    pictures = _input_pictures(dataset)
    changes = _changed_samples(comparison, evaluator)
    preprocessing = dataset.preprocessing.describe() if dataset.preprocessing else None
    warnings = messages_so_far("warning")
    page = Page(result, machine(), warnings, speed, layers or [], changes, pictures, preprocessing, continuations)
    return render_page(page).encode(errors="replace")


def _changed_samples(comparison: Comparison | None, evaluator: Evaluator) -> list[SideBySide]:
    """Present the samples whose answers changed most. In a folder, those of the least accurate model come first."""
    if comparison and evaluator.task:
        return [_side_by_side(changed, evaluator) for changed in comparison.changed]
    if not (isinstance(comparison, PartsComparison) and isinstance(evaluator, PartsEvaluator)):
        return []
    parts = comparison.parts
    changes = []
    for name in sorted(parts, key=lambda name: parts[name].check().sqnr_db or 0):
        for changed in parts[name].changed[:_CHANGES_OF_A_PART]:
            shown = _side_by_side(changed, evaluator.parts[name])
            changes.append(replace(shown, name=f"{name}, {changed.name}"))
    return changes


def _input_pictures(dataset: Dataset) -> list[tuple[str, bytes]]:
    """Return the names and JPEGs of a few images as the model saw them. Other kinds of data give none."""
    if not dataset.preprocessing:
        return []
    pictures = []
    for sample in dataset.subsample(_PICTURES).samples:
        picture = _picture(dataset, sample, 0)
        if picture:
            pictures.append((sample.names[0], as_jpeg(picture)))
    return pictures


def _picture(dataset: Dataset, sample: Sample, row: int) -> Image.Image | None:
    """Turn one row of a sample's image input back into a picture, by undoing its normalisation."""
    if dataset.preprocessing is None:
        return None
    feed = sample.load()
    if feed is None:
        return None
    pixels = max(feed.values(), key=lambda array: (array.ndim, array.size))
    return to_picture(pixels[row] if pixels.ndim == 4 else pixels, dataset.preprocessing)


def _side_by_side(changed: ChangedSample, evaluator: Evaluator) -> SideBySide:
    """Present both models' answers to a sample in the form that suits the task: sound, a drawing, classes or words."""
    assert evaluator.task is not None
    dataset = evaluator.dataset
    before = changed.answers.float
    after = changed.answers.quantized
    picture = _picture(dataset, changed.sample, changed.row)
    text = " | ".join(dataset.texts.texts.get(changed.name, ())) if dataset.texts else ""
    if isinstance(before, Clip):
        peak = float(np.abs(before.sound).max(initial=0))
        apart = f"{changed.change:.2f} dB apart"
        return SideBySide(changed.name, apart, None, Sides(as_sound(before, peak), as_sound(after, peak)))
    if isinstance(before, Boxes | Mask):
        size = image_size(changed.sample.load() or {})
        backdrop = picture or Image.new("RGB", size[::-1], "gray")
        float_drawing = as_jpeg(drawn_on(backdrop, before, after, evaluator.class_names), DRAWN_SIDE)
        quantized_drawing = as_jpeg(drawn_on(backdrop, after, before, evaluator.class_names), DRAWN_SIDE)
        legend = BOX_LEGEND if isinstance(before, Boxes) else MASK_LEGEND
        if isinstance(before, Boxes) and not evaluator.class_names:
            legend += f" {_HOW_TO_NAME}"
        return SideBySide(changed.name, text, None, Sides(float_drawing, quantized_drawing), legend=legend)
    jpeg = as_jpeg(picture) if picture else None
    if evaluator.task.label_kind is LabelKind.CLASS:
        names = _class_names(evaluator)
        label = evaluator.labels(changed.name) if evaluator.labels else None
        truth = None if label is None else class_name(label, names)
        legend = "" if names else _HOW_TO_NAME
        return SideBySide(changed.name, text, jpeg, Sides(*as_guesses(before, after, label, names)), truth, legend)
    words = (before, after) if evaluator.task.describe else ("", f"cosine {1 - changed.change:.4f}")
    return SideBySide(changed.name, text, jpeg, Sides(*words))


def _class_names(evaluator: Evaluator) -> Sequence[str]:
    """Return the names that the model or --class-names gives the classes, or else those of the labels' folders."""
    names = evaluator.class_names
    labels = evaluator.config.labels
    if names or not (labels and Path(labels).is_dir()):
        return names
    # Folders whose names are not all numbers were numbered in this order.
    folders = class_folders(Path(labels))
    return () if all(name.isdecimal() for name in folders) else folders
