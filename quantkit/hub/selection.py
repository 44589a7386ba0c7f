"""Choose, from the names of a repository's files, its float models and the files that go with them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from quantkit.core.errors import QuantkitError, suggestion
from quantkit.export.output import is_copy_of_weights
from quantkit.hub.address import Address
from quantkit.workloads.bundle import is_other_precision
from quantkit.workloads.chains import are_named_as_a_chain

# These are configs, vocabularies, chat templates, cards and licences. None of them is code or a pickle.
_COMPANION = re.compile(
    r".*\.(json|txt|md|ya?ml|jinja|model|spm|tiktoken|vocab|codes)|(LICEN[CS]E|NOTICE|COPYING)(-\w+)?", re.IGNORECASE
)
# sentence-transformers keeps the layers that follow the ONNX model in numbered folders, and cannot load without them.
_LATER_MODULE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")
# An error lists this many models, which fill a few lines of a terminal.
_MOST_LISTED = 12


def choose_models(address: Address, files: Sequence[str], has_recording: bool) -> list[str]:
    """Return the ONNX files that make up the model. The list is empty if the repository has none.

    Several files are one model if their names say how they generate text, or if a recording shows their use.
    """
    models = [name for name in files if PurePosixPath(name).match("[!.]*.onnx")]
    if address.file:
        if address.file not in models:
            nearest = suggestion(address.file, models) or f"To export one, pass {replace(address, file=None)}."
            raise QuantkitError(f"{address}: the repository has no such file. {nearest}")
        return [address.file]
    # Some publishers write model.int8.onnx or model-fp16.onnx.
    in_float = [name for name in models if not is_other_precision(re.sub(r"[.-](?=\w+\.onnx$)", "_", name))]
    candidates = in_float or models
    for place in (".", "onnx"):
        together = [name for name in candidates if str(PurePosixPath(name).parent) == place]
        if not together:
            continue
        if len(together) == 1 or has_recording or are_named_as_a_chain(together):
            return together
        raise _several_models_error(address, candidates, "pass a recording of their use as --data")
    if len(candidates) > 1:
        raise _several_models_error(address, candidates, "fetch their folder with `hf download`")
    return candidates


def _several_models_error(address: Address, models: Sequence[str], way_to_take_all: str) -> QuantkitError:
    listed = ", ".join(models[:_MOST_LISTED])
    if len(models) > _MOST_LISTED:
        listed += f" and {len(models) - _MOST_LISTED} more"
    return QuantkitError(
        f"{address}: holds {len(models)} models: {listed}. Name one, as in {replace(address, file=models[0])}. "
        f"If they work together, {way_to_take_all}."
    )


def choose_companions(files: Sequence[str], models: Sequence[str]) -> list[str]:
    """Return the configs, tokenizers and cards that lie beside the models, or in a folder above them."""
    folders = {PurePosixPath(), PurePosixPath("additional_chat_templates")}
    for model in models:
        folders.update(PurePosixPath(model).parents)
    companions = []
    for name in files:
        path = PurePosixPath(name)
        # A file such as voice.onnx.json belongs to that one model.
        owner, extension, _ = name.partition(".onnx")
        belongs_to_another = bool(extension) and owner + extension not in models
        if belongs_to_another or is_copy_of_weights(name):
            continue
        if _LATER_MODULE.fullmatch(name) or (path.parent in folders and _COMPANION.fullmatch(path.name)):
            companions.append(name)
    return companions


def unrecognised_files(files: Sequence[str], chosen: Sequence[str]) -> list[str]:
    """List the files that were not chosen, and are neither hidden nor another form of the model."""
    others = [name for name in files if name not in chosen and not name.startswith(".")]
    return [name for name in others if ".onnx" not in name and not is_copy_of_weights(name)]
