"""Pair each float file that a program may open with the quantized file that is to take its place."""

from pathlib import Path

import onnx

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import warn
from quantkit.graph.load import ModelSource
from quantkit.recorder.identity import digest_of
from quantkit.recorder.swap import KnownModel
from quantkit.workloads.bundle import HubModel, model_files, role_of, without_other_precisions


def paired_models(float_model: ModelSource, quantized_model: ModelSource) -> list[KnownModel]:
    """Describe each float file, with its counterpart if it has one. No model is loaded: the program does that."""
    originals = _files_of(float_model)
    quantized = _files_of(quantized_model)
    float_label = label_of(float_model)
    quantized_label = label_of(quantized_model)
    by_role = {role_of(name): path for name, path in quantized.items()}
    models = []
    has_changes = False
    for name, path in originals.items():
        counterpart = quantized.get(name) or by_role.get(role_of(name))
        if len(originals) == len(quantized) == 1:
            (counterpart,) = quantized.values()
        digest = digest_of(path)
        # Hashing also brings the quantized file into the system's cache, where the float one is.
        if counterpart and digest_of(counterpart) != digest:
            has_changes = True
        replacement = str(counterpart) if counterpart else None
        models.append(KnownModel(name, str(path), path.stat().st_size, digest, replacement))
    if not any(model.replacement for model in models):
        raise QuantkitError(
            f"{quantized_label} has no model with the name of one in {float_label} ({', '.join(originals)}). "
            "Compare a folder with its quantized form, or name one file of each."
        )
    if not has_changes:
        warn(f"{quantized_label} has the same content as {float_label}, so every run uses the same models.")
    return models


def label_of(model: ModelSource) -> str:
    return model.address if isinstance(model, HubModel) else str(model)


def _files_of(model: ModelSource) -> dict[str, Path]:
    """Return a model's files by name. The paths are absolute, since the program may change its working folder."""
    if isinstance(model, onnx.ModelProto):
        raise UsageError("A program opens its models from files. Save the model, and pass its path.")
    path = Path(model)
    if path.is_dir():
        names = model.models if isinstance(model, HubModel) else model_files(path, nested=True)
        return {name: path.absolute() / name for name in without_other_precisions(names)}
    if not path.is_file():
        raise QuantkitError(f"{path}: no such file or folder. Name both models, and then the command after `--`.")
    return {path.name: path.absolute()}
