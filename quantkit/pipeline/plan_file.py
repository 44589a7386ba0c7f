"""A saved plan: each layer's precision, as JSON that a person can edit. docs/formats.md describes it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast, get_args

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.precision import IN_FLOAT, SIXTEEN_BITS, Precision, Reason
from quantkit.backend.plan.scheme import Scheme
from quantkit.core.errors import QuantkitError, UsageError, suggestion
from quantkit.files.text import read_json
from quantkit.graph.fingerprint import fingerprint
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import name_of
from quantkit.numerics.formats import UINT16
from quantkit.report.models import Rounding

_FORMAT, _VERSION = "quantkit-plan", 1
# A plan of a million layers.
_LARGEST = 1 << 26


def _words(scheme: Scheme) -> dict[str, Precision]:
    """The precisions that a plan may ask for under these options."""
    default, target = scheme.precision, scheme.target
    words = {"default": default, "float": IN_FLOAT, "stored": default.stored()}
    if target.dynamic_ops:
        words |= {"dynamic": default.dynamic(), "per-token": default.dynamic(per_token=True)}
    if scheme.kind == "qdq" and UINT16.name in target.activation_types:
        words["16-bit"] = replace(default, activations=SIXTEEN_BITS)
    return words


def plan_bytes(contexts: Mapping[str, ModelContext], rounding: Rounding) -> bytes:
    scheme, entries = (
        next(iter(contexts.values())).scheme,
        {name: _entry(context) for name, context in contexts.items()},
    )
    head = {"format": _FORMAT, "version": _VERSION, "target": scheme.target.name, "form": scheme.kind}
    body = {"parts": entries} if len(entries) > 1 else next(iter(entries.values()))
    return f"{json.dumps({**head, 'rounding': rounding, **body}, indent=2)}\n".encode()


def _entry(context: ModelContext) -> dict[str, object]:
    layers, words = find_layers(context.base), _words(context.scheme)
    nodes = {
        name_of(node): next(word for word, each in words.items() if each == context.assignment.of(node).precision)
        for node in context.base.graph.all_nodes()
        if (node in layers or name_of(node) in context.assignment.choices)
        and context.assignment.of(node).reason is not Reason.ATTENTION
    }
    return {"fingerprint": fingerprint(context.source.model), "nodes": nodes}


def read_plan(path: Path, part: str, context: ModelContext) -> tuple[dict[str, Choice], Rounding]:
    """What it says of each node, pinned. A node that the flags keep in float stays so."""
    content, words = read_json(path, _LARGEST), _words(context.scheme)
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise QuantkitError(f"{path}: is not a plan. Make one with --save-plan.")
    if content.get("version") != _VERSION:
        raise QuantkitError(
            f"{path}: has format version {content.get('version')!r}, and this quantkit reads {_VERSION}. "
            f"Upgrade quantkit."
        )
    entry = content["parts"].get(part) if isinstance(content.get("parts"), dict) else content
    if not isinstance(entry, dict) or entry.get("fingerprint") != fingerprint(context.source.model):
        raise QuantkitError(
            f"{path}: is the plan of another model than {context.source.label}. Make one for this very file."
        )
    if (content.get("target"), content.get("form")) != (context.scheme.target.name, context.scheme.kind):
        raise UsageError(
            f"{path}: is a {content.get('form')} plan for {content.get('target')}. "
            f"Replay it with the options that made it."
        )
    if (rounding := content.get("rounding")) not in get_args(Rounding):
        raise QuantkitError(f"{path}: its rounding must be one of {', '.join(get_args(Rounding))}.")
    if not isinstance(entry.get("nodes"), dict):
        raise QuantkitError(f"{path}: its nodes must map each name to a precision. Make it again with --save-plan.")
    nodes, choices = {name_of(node): node for node in context.base.graph.all_nodes()}, {}
    for name, word in entry["nodes"].items():
        if name not in nodes:
            raise QuantkitError(f"{path}: the model has no node {name!r}. {suggestion(name, nodes)}")
        if not isinstance(word, str) or word not in words:
            raise QuantkitError(f"{path}: {name!r} cannot be {word!r} here. Choose from {', '.join(words)}.")
        if not context.assignment.refusal(nodes[name]):
            own = context.assignment.of(nodes[name])
            choices[name] = Choice(
                words[word], own.reason if own.precision == words[word] else Reason.PLAN, in_plan=True
            )
    return choices, cast(Rounding, rounding)
