"""Say what ONNX Runtime GenAI can run, and write the genai_config.json by which it runs a decoder on a device."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.targets import Target
from quantkit.core.errors import UsageError
from quantkit.core.events import warn
from quantkit.export.float16_cache import cache_inputs
from quantkit.graph.nodes import attribute, input_of, input_specs, name_of, size_along
from quantkit.workloads.bundle import Bundle, facts_of, settings_of
from quantkit.workloads.chains import is_decoder

GENAI_CONFIG = "genai_config.json"
_GENAI_INPUTS = ("input_ids", "attention_mask", "position_ids")
_GENAI_CACHE = re.compile(r"past_key_values\.\d+\.(key|value)")
# These are the options that GenAI's builder gives each provider. A captured graph needs fixed shapes and every node on
# the device, while these decoders read their lengths from a mask that grows.
_PROVIDER_OPTIONS = {
    "cuda": {"enable_cuda_graph": "0"},
    "webgpu": {"enableGraphCapture": "0", "validationMode": "basic"},
}
_PAST_KEYS_SLOT = 3


def genai_refusal(bundle: Bundle, cause: str) -> UsageError:
    """Return the error that says why GenAI cannot run this model."""
    return UsageError(f"{bundle.label}: ONNX Runtime GenAI cannot run it, because {cause}. Leave --loader genai out.")


def require_genai_decoder(bundle: Bundle) -> None:
    """Refuse anything but a single decoder for which a genai_config.json exists or can be written."""
    source = next(iter(bundle.parts.values()))
    if len(bundle.parts) > 1 or not is_decoder(source):
        raise genai_refusal(bundle, "it is not one decoder of tokens")
    if settings_of(bundle, GENAI_CONFIG):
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


def genai_context_length(bundle: Bundle) -> int:
    """Return the most tokens that GenAI will give the decoder."""
    own_length = settings_of(bundle, GENAI_CONFIG).get("model", {}).get("context_length")
    length = own_length or _context_length(settings_of(bundle, "config.json"))
    if not length:
        raise genai_refusal(bundle, "no config.json gives its max_position_embeddings")
    return int(length)


def _context_length(config: Mapping[str, Any]) -> int | None:
    return config.get("max_position_embeddings") or config.get("n_positions")


def has_grouped_attention(scheme: Scheme) -> bool:
    """Return whether the scheme's provider has a GroupQueryAttention that can be used.

    CUDA has none for float32. WebGPU's shares its shader with MultiHeadAttention, and also ignores a soft cap.
    """
    target = scheme.target
    return not target.has_only_blocks or (target.trusts_fused_attention and scheme.in_float16)


def genai_config(bundle: Bundle, models: Mapping[str, ir.Model], target: Target) -> dict[str, Any] | None:
    """Return the config that runs the decoder on the target, or None if the folder's own config does that."""
    own_config = settings_of(bundle, GENAI_CONFIG)
    [(name, model)] = models.items()
    if own_config:
        config = copy.deepcopy(own_config)
    else:
        overrides = {key: value for key, value in settings_of(bundle, "generation_config.json").items() if value}
        config = _new_config(name, model, settings_of(bundle, "config.json") | overrides)
    if target.name in _PROVIDER_OPTIONS:
        _select_provider(config, target.name)
        _warn_of_unfit_attention(model, target)
    return None if config == own_config else config


def _select_provider(config: dict[str, Any], provider: str) -> None:
    """Make this the decoder's only provider. Options that the config already has for it are kept."""
    decoder = config.setdefault("model", {}).setdefault("decoder", {})
    session = decoder.setdefault("session_options", {})
    own_entries = [entry for entry in session.get("provider_options", ()) if provider in map(str.lower, entry)]
    session["provider_options"] = own_entries or [{provider: dict(_PROVIDER_OPTIONS[provider])}]


def _warn_of_unfit_attention(model: ir.Model, target: Target) -> None:
    """Warn of a GroupQueryAttention that the provider runs badly, which a model may have come with."""
    layers = _grouped_layers(model)
    if layers and not target.trusts_fused_attention:
        warn(
            f"The model came with GroupQueryAttention, which the {target.name} provider may compute wrongly on 32 "
            "tokens or more at once. Check it on your device, or quantize Optimum's export of the model."
        )
    elif any(input_of(layer).dtype == ir.DataType.FLOAT for layer in layers):
        warn(f"The {target.name} provider leaves GroupQueryAttention in float32 to the CPU, and this model has some.")


def _new_config(file: str, model: ir.Model, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Build genai_config.json from a decoder with fused attention and the settings of its source's configs."""
    decoder = _decoder_config(file, model, settings)
    logits = next(value for value in model.graph.outputs if value.name == "logits")
    end_tokens = settings.get("eos_token_id") or 0
    first_end_token = end_tokens[0] if isinstance(end_tokens, list) else end_tokens
    search = {"max_length": _context_length(settings), "past_present_share_buffer": _appends_in_place(model)}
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


def _grouped_layers(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if node.op_type == "GroupQueryAttention"]


def _appends_in_place(model: ir.Model) -> bool:
    """Return whether attention can append to GenAI's own buffers. Behind a Cast, each would be copied whole."""
    layers = _grouped_layers(model)
    return bool(layers) and all(input_of(layer, _PAST_KEYS_SLOT).is_graph_input() for layer in layers)


def _decoder_config(file: str, model: ir.Model, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the decoder's sizes, inputs and outputs, as GenAI needs them to allocate and bind its cache."""
    layers = _grouped_layers(model)
    inputs = {name_of(value): value for value in model.graph.inputs}
    first_keys = inputs["past_key_values.0.key"]
    if layers:
        heads = attribute(layers[0], "num_heads")
        shared_heads = attribute(layers[0], "kv_num_heads")
    else:
        # GenAI sizes the cache by the heads of the keys alone.
        declared_heads = settings.get("num_attention_heads") or settings.get("n_head")
        shared_heads = size_along(first_keys, 1) or settings.get("num_key_value_heads") or declared_heads
        heads = declared_heads or shared_heads
    width = settings.get("hidden_size") or settings.get("n_embd")
    head_size = size_along(first_keys, -1) or settings.get("head_dim") or (width or 0) // heads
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
        "num_hidden_layers": len(cache_inputs(model)) // 2,
        "num_key_value_heads": shared_heads,
    }
