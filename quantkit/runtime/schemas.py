"""Look up the types that an operator takes. The runtime is asked, since it also knows its own operators."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

from onnxruntime.capi import onnxruntime_pybind11_state


@dataclass(frozen=True)
class Parameter:
    """A parameter is an operator's input or output. Those that share a type variable must have the same type."""

    name: str
    variable: str
    # These are spelled as ONNX spells them, as in "tensor(float16)".
    types: frozenset[str]


@dataclass(frozen=True)
class Signature:
    """A signature lists an operator's parameters. The last input or output stands for any further ones."""

    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]

    def input(self, slot: int) -> Parameter:
        return self.inputs[min(slot, len(self.inputs) - 1)]

    def output(self, slot: int) -> Parameter:
        return self.outputs[min(slot, len(self.outputs) - 1)]


@cache
def signature_of(domain: str, op_type: str, opset: int) -> Signature | None:
    """Return the operator's signature in this opset, or None if the runtime does not know the operator."""
    schemas = [schema for schema in _schemas().get((domain, op_type), ()) if schema.since_version <= opset]
    if not schemas:
        return None
    schema = max(schemas, key=lambda schema: schema.since_version)
    return Signature(tuple(map(_parameter, schema.inputs)), tuple(map(_parameter, schema.outputs)))


def _parameter(formal: Any) -> Parameter:
    return Parameter(formal.name, formal.typeStr, frozenset(formal.types))


@cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    """Return every version of each operator's schema, by the operator's domain and type."""
    schemas = defaultdict(list)
    for schema in onnxruntime_pybind11_state.get_all_operator_schema():
        schemas[schema.domain, schema.name].append(schema)
    return dict(schemas)
