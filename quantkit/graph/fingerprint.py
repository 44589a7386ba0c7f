"""Hashes of what a loaded model computes, whichever way its weights are stored.

Calibration files hold these, so what goes into them must never change.
"""

import hashlib
from collections.abc import Iterable

import onnx_ir as ir

from quantkit.graph.nodes import array_of, bytes_of, name_of, required_inputs, tensor_array

_PLAIN = {getattr(ir.AttributeType, name) for name in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS")}


def fingerprint(model: ir.Model) -> str:
    """Of the wiring, the plain attributes and the weights."""
    digest = hashlib.sha256()
    digest.update(repr([name_of(value) for value in required_inputs(model)]).encode())
    for node in model.graph.all_nodes():
        wiring = [[value.name if value else "" for value in side] for side in (node.inputs, node.outputs)]
        settings = [(name, found.value) for name, found in sorted(node.attributes.items()) if found.type in _PLAIN]
        settings = [(name, list(value) if isinstance(value, tuple) else value) for name, value in settings]
        digest.update(repr((node.op_type, wiring, settings)).encode())
    for name, value in sorted(model.graph.initializers.items()):
        array = array_of(value)
        digest.update(repr((name, array.shape)).encode())
        if array.dtype.kind not in "OSU":
            digest.update(bytes_of(array))
    return digest.hexdigest()


def semantics(model: ir.Model) -> str:
    """Of what gives that wiring its meaning: opsets, domains, types, and attributes that are tensors."""
    nodes = list(model.graph.all_nodes())
    given = (*required_inputs(model), *(value for _, value in sorted(model.graph.initializers.items())))
    facts = (
        [(node.domain, model.opset_imports.get(node.domain)) for node in nodes],
        [int(each.dtype or 0) for each in given],
    )
    digest = hashlib.sha256(repr(facts).encode())
    for found in (found for node in nodes for _, found in sorted(node.attributes.items())):
        if found.type == ir.AttributeType.TENSOR:
            digest.update(repr((int(found.value.dtype), tensor_array(found.value).tolist())).encode())
    return digest.hexdigest()


def joined_hash(hashes: Iterable[str]) -> str:
    """Of several parts, in order. That of a single part is its own."""
    parts = list(hashes)
    return parts[0] if len(parts) == 1 else hashlib.sha256("".join(parts).encode()).hexdigest()
