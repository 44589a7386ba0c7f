"""Name a folder's models as Transformers.js looks for them, and write the settings by which it loads them."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import onnx_ir as ir

from quantkit.backend.plan.scheme import Scheme
from quantkit.core.errors import UsageError
from quantkit.data.chat import TEMPLATE_FILE, TOKENIZER_CONFIG
from quantkit.export.float16_cache import cache_inputs
from quantkit.files.text import read_text
from quantkit.graph.nodes import input_of
from quantkit.graph.save import needs_side_file
from quantkit.workloads.bundle import Bundle, facts_of, plain_stem, settings_of

# The settings have this key in config.json.
JS_CONFIG = "transformers.js_config"
# Transformers.js picks a file by its `dtype`. It has no name for 8-bit weights between float16 activations.
_SUFFIXES = {"q8": "_quantized", "q4": "_q4", "q4f16": "_q4f16", "fp16": "_fp16"}
# Transformers.js has a device of the same name as each of these targets.
_DEVICES = ("webgpu", "cuda")
_SPLIT_DECODER = ("decoder_model", "decoder_with_past_model")
_BLOCK_SCALES_SLOT = 2


def parts_for_js(bundle: Bundle) -> Bundle:
    """Return the bundle with only the parts that Transformers.js loads, or refuse it."""
    if not settings_of(bundle, "config.json").get("model_type"):
        raise UsageError(f"{bundle.label}: Transformers.js needs a config.json that names the model_type. Add it.")
    split = [name for name in bundle.parts if plain_stem(name) in _SPLIT_DECODER]
    if split and "decoder_model_merged" not in map(plain_stem, bundle.parts):
        raise UsageError(f"{bundle.label}: Transformers.js loads only a merged decoder. Export it with its past.")
    return bundle.without(split)


def js_place(name: str, dtype: str) -> str:
    """Return the path at which Transformers.js looks for a part in this precision."""
    return f"onnx/{plain_stem(name)}{_SUFFIXES[dtype]}.onnx"


def js_settings(own: Mapping[str, Any], models: Collection[ir.Model], schemes: Sequence[Scheme]) -> dict[str, Any]:
    """Return the folder's own settings, with the precision, the device and the cache's type of these models."""
    settings = dict(own)
    settings["dtype"] = _dtype(models, schemes)
    target = schemes[0].target
    if target.name in _DEVICES:
        settings["device"] = target.name
    # Version 3 makes the first, empty cache in this type, or else in float32. Version 4 asks the model.
    settings.pop("kv_cache_dtype", None)
    if any(map(_has_float16_cache, models)):
        settings["kv_cache_dtype"] = "float16"
    return settings


def js_tokenizer_config(bundle: Bundle) -> dict[str, Any] | None:
    """Return the tokenizer's config with the chat template in it, or None if that has no file of its own.

    The library's tokenizers read a template only from this config.
    """
    template_file = facts_of(next(iter(bundle.parts.values()))).beside(TEMPLATE_FILE)
    if template_file is None:
        return None
    return settings_of(bundle, TOKENIZER_CONFIG) | {"chat_template": read_text(template_file)}


def _dtype(models: Collection[ir.Model], schemes: Sequence[Scheme]) -> str:
    """Return the name that Transformers.js has for the lowest precision among the parts."""
    weight_types: set[str] = {scheme.weight_type for scheme in schemes}
    if "int4" in weight_types:
        return "q4f16" if any(map(_multiplies_blocks_in_float16, models)) else "q4"
    return "fp16" if weight_types == {"float16"} else "q8"


def _multiplies_blocks_in_float16(model: ir.Model) -> bool:
    products = [node for node in model.graph.all_nodes() if node.op_type == "MatMulNBits"]
    return any(input_of(node, _BLOCK_SCALES_SLOT).dtype == ir.DataType.FLOAT16 for node in products)


def _has_float16_cache(model: ir.Model) -> bool:
    return any(value.dtype == ir.DataType.FLOAT16 for value in cache_inputs(model))


def side_file_counts(bundle: Bundle, models: Mapping[str, ir.Model], places: Mapping[str, str]) -> dict[str, int]:
    """Return how many side files Transformers.js has to fetch for each model that has any, by its file's name."""
    counts = {}
    for name, model in models.items():
        if needs_side_file(model, bool(bundle.parts[name].side_files)):
            counts[PurePosixPath(places[name]).name] = 1
    return counts
