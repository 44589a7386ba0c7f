"""Hashes what a loaded model computes, whichever way its weights are stored.

Calibration files hold these hashes, so what goes into them must never change.
"""

import hashlib
from collections.abc import Iterable

import onnx_ir as ir

from quantkit.graph.nodes import array_of, bytes_of, name_of, required_inputs, tensor_array

_PLAIN_TYPES = {getattr(ir.AttributeType, name) for name in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS")}


def fingerprint(model: ir.Model) -> str:
    """Hash the model's wiring, its number and string attributes, and its weights."""
    digest = hashlib.sha256()
    digest.update(repr([name_of(value) for value in required_inputs(model)]).encode())
    for node in model.graph.all_nodes():
        input_names = [value.name if value else "" for value in node.inputs]
        output_names = [value.name if value else "" for value in node.outputs]
        wiring = [input_names, output_names]
        digest.update(repr((node.op_type, wiring, _plain_attributes(node))).encode())
    for name, value in sorted(model.graph.initializers.items()):
        array = array_of(value)
        digest.update(repr((name, array.shape)).encode())
        holds_strings = array.dtype.kind in "OSU"
        if not holds_strings:
            digest.update(bytes_of(array))
    return digest.hexdigest()


def _plain_attributes(node: ir.Node) -> list[tuple[str, object]]:
    """Return the number and string attributes, sorted by name. Sequences are always lists, so they print alike."""
    attributes = []
    for name, attr in sorted(node.attributes.items()):
        if attr.type in _PLAIN_TYPES:
            value = list(attr.value) if isinstance(attr.value, tuple) else attr.value
            attributes.append((name, value))
    return attributes


def semantics(model: ir.Model) -> str:
    """Hash what `fingerprint` leaves out: opsets, domains, element types, and attributes that are tensors."""
    nodes = list(model.graph.all_nodes())
    opsets = [(node.domain, model.opset_imports.get(node.domain)) for node in nodes]
    initializers = [value for _, value in sorted(model.graph.initializers.items())]
    element_types = [int(value.dtype or 0) for value in (*required_inputs(model), *initializers)]
    digest = hashlib.sha256(repr((opsets, element_types)).encode())
    for node in nodes:
        for _, attr in sorted(node.attributes.items()):
            if attr.type == ir.AttributeType.TENSOR:
                digest.update(repr((int(attr.value.dtype), tensor_array(attr.value).tolist())).encode())
    return digest.hexdigest()


def joined_hash(hashes: Iterable[str]) -> str:
    """Combine the parts' hashes in order. A single hash is returned unchanged."""
    parts = list(hashes)
    return parts[0] if len(parts) == 1 else hashlib.sha256("".join(parts).encode()).hexdigest()
