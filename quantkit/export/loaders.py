"""Lay out a folder as each library expects it, with the models' names and the configs that point to them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.targets import Target
from quantkit.core.errors import UsageError
from quantkit.data.chat import TOKENIZER_CONFIG
from quantkit.export.genai import GENAI_CONFIG, genai_config, require_genai_decoder
from quantkit.export.transformers_js import (
    JS_CONFIG,
    js_place,
    js_settings,
    js_tokenizer_config,
    parts_for_js,
    side_file_counts,
)
from quantkit.options.catalog import Loader
from quantkit.workloads.bundle import Bundle, settings_of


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
    if not (target.has_fused_operators or target.has_only_blocks):
        raise UsageError(
            f"--loader {loader} writes for ONNX Runtime's own kernels. Use --target cpu, vnni, arm, webgpu or cuda."
        )
    if loader == "genai":
        require_genai_decoder(bundle)
        return bundle
    return parts_for_js(bundle)


def layout_of(
    bundle: Bundle, models: Mapping[str, ir.Model], loader: Loader | None, schemes: Sequence[Scheme] = ()
) -> FolderLayout:
    """Decide where each model goes, and write the config by which the loader finds it.

    With no loader, the models keep their names. Settings for Transformers.js are then corrected only where they
    would point to files that the new folder lacks.
    """
    places = {name: name for name in models}
    files = {}
    if loader == "genai":
        new_config = genai_config(bundle, models, schemes[0].target)
        if new_config:
            files[GENAI_CONFIG] = _json_text(new_config)

    config = settings_of(bundle, "config.json")
    js_config = dict(config.get(JS_CONFIG) or {})
    if loader == "transformers.js":
        js_config = js_settings(js_config, models.values(), schemes)
        places = {name: js_place(name, js_config["dtype"]) for name in models}
        tokenizer_config = js_tokenizer_config(bundle)
        if tokenizer_config:
            files[TOKENIZER_CONFIG] = _json_text(tokenizer_config)
    elif config and bundle.left_out and all(name.startswith("onnx/") for name in models):
        # A browser would ask for one of the precisions that are left out.
        js_config["dtype"] = "fp32"
    elif not js_config.get("use_external_data_format"):
        return FolderLayout(places, files)
    js_config.pop("device_config", None)
    js_config["use_external_data_format"] = side_file_counts(bundle, models, places)
    files["config.json"] = _json_text(config | {JS_CONFIG: js_config})
    return FolderLayout(places, files)


def _json_text(config: Mapping[str, Any]) -> str:
    return json.dumps(config, indent=2) + "\n"
