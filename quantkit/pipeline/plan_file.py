"""A saved plan gives each layer's precision, as JSON that a person can edit. docs/formats.md describes it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.precision import IN_FLOAT, SIXTEEN_BITS, Precision, Reason
from quantkit.backend.plan.scheme import Scheme
from quantkit.core.errors import QuantkitError, UsageError, suggestion
from quantkit.core.modes import Mode
from quantkit.files.text import read_json
from quantkit.graph.fingerprint import fingerprint
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import name_of
from quantkit.numerics.formats import UINT16
from quantkit.pipeline.config import PipelineConfig
from quantkit.pipeline.protocol import RunAlgorithm
from quantkit.pipeline.state import Part, State
from quantkit.report.models import Rounding

_FORMAT = "quantkit-plan"
_VERSION = 1
# A plan of `quantize` has this version, which adds each part's `scheme`.
_CHOSEN_VERSION = 2
# This is room for a plan of a million layers.
_MOST_BYTES = 1 << 26


class FollowPlan(RunAlgorithm):
    """This step pins each node to the precision that a saved plan gives it."""

    name = "plan"

    def is_wanted(self, config: PipelineConfig) -> bool:
        return config.plan is not None

    def apply(self, state: State) -> State:
        path = state.config.plan
        assert path is not None
        content = _read_content(path)
        entries = {name: _entry_for(path, content, name, part.context) for name, part in state.parts.items()}
        if state.config.chooses_scheme:
            # The plan has been checked before any work, and is followed after calibration.
            return state
        parts = {}
        for name, part in state.parts.items():
            context = part.context.reassigned(_pinned_choices(path, entries[name]["nodes"], part.context))
            assignment = replace(context.assignment, unplanned=part.context.assignment)
            parts[name] = Part(replace(context, assignment=assignment))
        return replace(state, parts=parts, rounding=content["rounding"])


class FollowChosenPlan(RunAlgorithm):
    """For `quantize`, this step gives each part its planned scheme and precisions.

    It comes after calibration, as the choice did, so that both go by the very same statistics.
    """

    name = "plan"

    def is_wanted(self, config: PipelineConfig) -> bool:
        return config.plan is not None and config.chooses_scheme

    def apply(self, state: State) -> State:
        path = state.config.plan
        assert path is not None
        content = _read_content(path)
        parts = {}
        for name, part in state.parts.items():
            entry = _entry_for(path, content, name, part.context)
            context = part.context.with_settings(has_zero_points=entry.get("zero_points", True))
            form = entry.get("scheme", content["form"])
            switched = replace(part, context=context).switched_to(form).replanned()
            parts[name] = switched.reassigned(_pinned_choices(path, entry["nodes"], switched.context)).replanned()
        return replace(state, parts=parts, rounding=content["rounding"])


def plan_bytes(contexts: Mapping[str, ModelContext], rounding: Rounding) -> bytes:
    """Return the file that --save-plan writes for these parts."""
    first = next(iter(contexts.values()))
    content: dict[str, object] = {
        "format": _FORMAT,
        "version": _CHOSEN_VERSION if first.alternatives else _VERSION,
        "target": first.scheme.target.name,
        # A replay has to calibrate for the same scheme, whichever one the parts end up with.
        "form": next(iter(first.alternatives), first.scheme.kind),
        "rounding": rounding,
    }
    entries = {name: _entry_of(context) for name, context in contexts.items()}
    if len(entries) > 1:
        content["parts"] = entries
    else:
        content.update(next(iter(entries.values())))
    return f"{json.dumps(content, indent=2)}\n".encode()


def _precisions_by_word(scheme: Scheme) -> dict[str, Precision]:
    """Return the precisions that a plan may ask for under this scheme, by the words that the file has for them."""
    default = scheme.precision
    if scheme.kind == "float16":
        return {"default": default, "float": IN_FLOAT}
    precisions = {"default": default, "float": IN_FLOAT, "stored": default.stored()}
    if scheme.target.has_only_blocks and default.mode is Mode.BLOCKS:
        precisions["8-bit"] = default.in_8_bit_blocks()
    if scheme.target.dynamic_ops:
        precisions["dynamic"] = default.dynamic()
        precisions["per-token"] = default.dynamic(per_token=True)
    if scheme.kind == "qdq" and UINT16.name in scheme.target.activation_types:
        precisions["16-bit"] = replace(default, activations=SIXTEEN_BITS)
    return precisions


def _entry_of(context: ModelContext) -> dict[str, object]:
    """Describe one part by its fingerprint, and the precision of each layer and each node that has its own."""
    layers = find_layers(context.base)
    precisions = _precisions_by_word(context.scheme)
    nodes = {}
    for node in context.base.graph.all_nodes():
        choice = context.assignment.of(node)
        is_listed = node in layers or name_of(node) in context.assignment.choices
        # The flags alone decide the precision of attention's products.
        if is_listed and choice.reason is not Reason.ATTENTION:
            nodes[name_of(node)] = next(word for word, precision in precisions.items() if precision == choice.precision)
    scheme: dict[str, object] = {"scheme": context.scheme.kind} if context.alternatives else {}
    if not context.scheme.has_zero_points:
        scheme["zero_points"] = False
    return {"fingerprint": fingerprint(context.source.model), **scheme, "nodes": nodes}


def _read_content(path: Path) -> dict[str, Any]:
    """Read the file, and refuse it unless it is a plan of a known version."""
    content = read_json(path, _MOST_BYTES)
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise QuantkitError(f"{path}: is not a plan. Make one with --save-plan.")
    if content.get("version") not in (_VERSION, _CHOSEN_VERSION):
        raise QuantkitError(
            f"{path}: has format version {content.get('version')!r}, and this quantkit reads up to {_CHOSEN_VERSION}. "
            "Upgrade quantkit."
        )
    return content


def _entry_for(path: Path, content: dict[str, Any], part: str, context: ModelContext) -> dict[str, Any]:
    """Return the plan's entry for this part, and refuse a plan that is malformed or was made for another run."""
    entry = content["parts"].get(part) if isinstance(content.get("parts"), dict) else content
    if not isinstance(entry, dict) or entry.get("fingerprint") != fingerprint(context.source.model):
        raise QuantkitError(
            f"{path}: is the plan of another model than {context.source.label}. Make one for this very file."
        )
    forms = list(context.alternatives)
    if content["version"] == _CHOSEN_VERSION and not forms:
        raise UsageError(f"{path}: was saved by `quantkit quantize`. Replay it with that command.")
    if content.get("target") != context.scheme.target.name or content.get("form") != context.scheme.kind:
        raise UsageError(
            f"{path}: is a {content.get('form')} plan for {content.get('target')}. "
            "Replay it with the options that made it."
        )
    if "scheme" in entry and entry["scheme"] not in forms:
        raise UsageError(
            f"{path}: asks for the scheme {entry['scheme']!r}, which these options rule out. "
            "Replay it with the options that made it."
        )
    zero_points = entry.get("zero_points", True)
    can_drop_zero_points = bool(forms) and context.scheme.target.takes_signed_block_scales
    is_valid = zero_points is True or (zero_points is False and can_drop_zero_points)
    if not is_valid:
        raise QuantkitError(
            f"{path}: its zero_points can only be false, in a plan of `quantize` for x86. Delete that key."
        )
    if content.get("rounding") not in get_args(Rounding):
        raise QuantkitError(f"{path}: its rounding must be one of {', '.join(get_args(Rounding))}.")
    if not isinstance(entry.get("nodes"), dict):
        raise QuantkitError(f"{path}: its nodes must map each name to a precision. Make it again with --save-plan.")
    return entry


def _pinned_choices(path: Path, words: Mapping[str, object], context: ModelContext) -> dict[str, Choice]:
    """Turn the plan's word for each node into a pinned choice. A node that the flags keep in float stays so."""
    precisions = _precisions_by_word(context.scheme)
    nodes = {name_of(node): node for node in context.base.graph.all_nodes()}
    choices = {}
    for name, word in words.items():
        if name not in nodes:
            raise QuantkitError(f"{path}: the model has no node {name!r}. {suggestion(name, nodes)}")
        if not isinstance(word, str) or word not in precisions:
            raise QuantkitError(f"{path}: {name!r} cannot be {word!r} here. Choose from {', '.join(precisions)}.")
        if context.assignment.refusal(nodes[name]):
            continue
        unplanned = context.assignment.of(nodes[name])
        reason = unplanned.reason if unplanned.precision == precisions[word] else Reason.PLAN
        choices[name] = Choice(precisions[word], reason, in_plan=True)
    return choices
