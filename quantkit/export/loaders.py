"""Lay out a folder as each library expects it, with the models' names and the configs that point to them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import onnx_ir as ir

from quantkit.backend.plan.targets import Target
from quantkit.core.errors import UsageError
from quantkit.graph.nodes import attribute, input_specs, name_of, size_along
from quantkit.graph.save import needs_side_file
from quantkit.options.catalog import Loader
from quantkit.workloads.bundle import Bundle, facts_of, plain_stem
from quantkit.workloads.chains import is_decoder

_JS_CONFIG = "transformers.js_config"
# Transformers.js picks a file by its `dtype`.
_JS_SUFFIXES = {"q8": "_quantized", "q4": "_q4"}
_SPLIT_DECODER = ("decoder_model", "decoder_with_past_model")
_GENAI_INPUTS = ("input_ids", "attention_mask", "position_ids")
_GENAI_CACHE = re.compile(r"past_key_values\.\d+\.(key|value)")


@dataclass(frozen=True)
class FolderLayout:
    """A layout says where the parts go in an output folder, and which text files are written with them."""

    # This maps each part's name in the bundle to its path in the folder.
    places: Mapping[str, str]
    # This maps the path of each text file that is written anew to its content.
    files: Mapping[str, str] = field(default_factory=dict)


def for_loader(bundle: Bundle, loader: Loader, target: Target) -> Bundle:
    """Return the bundle with only the parts that the library loads. What it cannot load is refused before any work."""
    if bundle.folder is None:
        raise UsageError(f"--loader writes a folder, and {bundle.label} is a file. Pass the folder that holds it.")
    if not target.has_fused_operators:
        raise UsageError(f"--loader {loader} writes for ONNX Runtime's CPU kernels. Use --target cpu, vnni or arm.")
    if loader == "genai":
        _require_genai_decoder(bundle)
        return bundle
    if not _settings(bundle, "config.json").get("model_type"):
        raise UsageError(f"{bundle.label}: Transformers.js needs a config.json that names the model_type. Add it.")
    split = [name for name in bundle.parts if plain_stem(name) in _SPLIT_DECODER]
    if split and "decoder_model_merged" not in map(plain_stem, bundle.parts):
        raise UsageError(f"{bundle.label}: Transformers.js loads only a merged decoder. Export it with its past.")
    return bundle.without(split)


def genai_refusal(bundle: Bundle, cause: str) -> UsageError:
    """Return the error that says why GenAI cannot run this model."""
    return UsageError(f"{bundle.label}: ONNX Runtime GenAI cannot run it, because {cause}. Leave --loader genai out.")


def _require_genai_decoder(bundle: Bundle) -> None:
    """Refuse anything but a single decoder for which a genai_config.json exists or can be written."""
    source = next(iter(bundle.parts.values()))
    if len(bundle.parts) > 1 or not is_decoder(source):
        raise genai_refusal(bundle, "it is not one decoder of tokens")
    if _settings(bundle, "genai_config.json"):
        return
    names = [spec.name for spec in input_specs(source.model)]
    others = [name for name in names if name not in _GENAI_INPUTS and not _GENAI_CACHE.fullmatch(name)]
    if others:
        raise genai_refusal(bundle, f"it has an input {others[0]!r}")
    if "attention_mask" not in names or not any(map(_GENAI_CACHE.fullmatch, names)):
        raise genai_refusal(bundle, "it was exported without a cache or an attention_mask")
    # A config that gives no length is refused here, before any work.
    genai_context_length(bundle)
    if not facts_of(source).beside("tokenizer.json"):
        raise genai_refusal(bundle, "it has no tokenizer.json")


def _settings(bundle: Bundle, name: str) -> dict[str, Any]:
    """Read the named JSON config that lies beside the model. A missing file gives an empty dict."""
    return facts_of(next(iter(bundle.parts.values()))).settings(name)


def genai_context_length(bundle: Bundle) -> int:
    """Return the most tokens that GenAI will give the decoder."""
    own_length = _settings(bundle, "genai_config.json").get("model", {}).get("context_length")
    length = own_length or _context_length(_settings(bundle, "config.json"))
    if not length:
        raise genai_refusal(bundle, "no config.json gives its max_position_embeddings")
    return int(length)


def _context_length(config: Mapping[str, Any]) -> int | None:
    return config.get("max_position_embeddings") or config.get("n_positions")


def layout_of(bundle: Bundle, models: Mapping[str, ir.Model], loader: Loader | None, bits: int = 8) -> FolderLayout:
    """Decide where each model goes, and write the config by which the loader finds it.

    With no loader, the models keep their names. Settings for Transformers.js are then corrected only where they
    would point to files that the new folder lacks.
    """
    places = {name: name for name in models}
    config = _settings(bundle, "config.json")
    if loader == "genai" and not _settings(bundle, "genai_config.json"):
        [(name, model)] = models.items()
        overrides = {key: value for key, value in _settings(bundle, "generation_config.json").items() if value}
        genai_config = _genai_config(name, model, config | overrides)
        return FolderLayout(places, {"genai_config.json": _json_text(genai_config)})

    js_config = dict(config.get(_JS_CONFIG) or {})
    if loader == "transformers.js":
        dtype = f"q{bits}"
        js_config["dtype"] = dtype
        places = {name: f"onnx/{plain_stem(name)}{_JS_SUFFIXES[dtype]}.onnx" for name in models}
    elif config and bundle.left_out and all(name.startswith("onnx/") for name in models):
        # A browser would ask for one of the precisions that are left out.
        js_config["dtype"] = "fp32"
    elif not js_config.get("use_external_data_format"):
        return FolderLayout(places)
    js_config.pop("device_config", None)
    side_file_counts = {}
    for name, model in models.items():
        if needs_side_file(model, bool(bundle.parts[name].side_files)):
            side_file_counts[PurePosixPath(places[name]).name] = 1
    js_config["use_external_data_format"] = side_file_counts
    return FolderLayout(places, {"config.json": _json_text(config | {_JS_CONFIG: js_config})})


def _json_text(config: Mapping[str, Any]) -> str:
    return json.dumps(config, indent=2) + "\n"


def _genai_config(file: str, model: ir.Model, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Build genai_config.json from a decoder with fused attention and the settings of its source's configs."""
    decoder = _genai_decoder_config(file, model, settings)
    logits = next(value for value in model.graph.outputs if value.name == "logits")
    end_tokens = settings.get("eos_token_id") or 0
    first_end_token = end_tokens[0] if isinstance(end_tokens, list) else end_tokens
    search = {"max_length": _context_length(settings), "past_present_share_buffer": True}
    for key in ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"):
        if key in settings:
            search[key] = settings[key]
    return {
        "model": {
            # GenAI gives this type to any decoder whose graph does all the work.
            "type": "decoder",
            "bos_token_id": settings.get("bos_token_id") or 0,
            "eos_token_id": end_tokens,
            "pad_token_id": settings.get("pad_token_id") or first_end_token,
            "context_length": _context_length(settings),
            "vocab_size": size_along(logits, -1) or settings["vocab_size"],
            "decoder": decoder,
        },
        "search": search,
    }


def _genai_decoder_config(file: str, model: ir.Model, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the decoder's sizes, inputs and outputs, as GenAI needs them to allocate and bind its cache."""
    layers = [node for node in model.graph if node.op_type == "GroupQueryAttention"]
    inputs = {name_of(value): value for value in model.graph.inputs}
    heads = attribute(layers[0], "num_heads")
    width = settings.get("hidden_size") or settings.get("n_embd")
    head_size = size_along(inputs["past_key_values.0.key"], -1) or settings.get("head_dim") or (width or 0) // heads
    input_names = {name: name for name in _GENAI_INPUTS if name in inputs}
    input_names["past_key_names"] = "past_key_values.%d.key"
    input_names["past_value_names"] = "past_key_values.%d.value"
    return {
        "session_options": {"provider_options": []},
        "filename": file,
        "head_size": head_size,
        "hidden_size": width or heads * head_size,
        "inputs": input_names,
        "outputs": {
            "logits": "logits",
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
        "num_attention_heads": heads,
        "num_hidden_layers": len(layers),
        "num_key_value_heads": attribute(layers[0], "kv_num_heads"),
    }
