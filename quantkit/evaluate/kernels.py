"""This module finds which weighted nodes the CPU provider runs as integer kernels, and why others stay float."""

import re
from collections.abc import Sequence

import onnx_ir as ir

from quantkit.graph.nodes import attribute, input_of, name_of, op, optional_input, readers
from quantkit.graph.operators import Family
from quantkit.graph.weighted import Product, find_products, users_products
from quantkit.report.models import IntegerShare, Kernel
from quantkit.runtime.models import fused_graph


def kernel_census(model: ir.Model, label: str) -> list[Kernel]:
    """Return, for each weighted node, the kernel that runs it once the runtime has fused the graph."""
    fused = [product for product in find_products(fused_graph(model, label)) if product.weight is not None]
    # A fused node keeps its name, perhaps with a suffix, and usually the name of its weights.
    by_name = {re.sub(r"_token_\d+$|/MatMulAddFusion.*", "", name_of(product.node)): product for product in fused}
    by_weight = {product.weight.name: product for product in fused if product.weight is not None and product.integer}
    entries = []
    for product in users_products(model):
        if product.weight is None:
            continue
        kernel = by_name.get(name_of(product.node)) or by_weight.get(product.weight.name)
        integer = product.integer or (kernel is not None and kernel.integer)
        reason = None if integer else _why_float(product)
        runs_as = (kernel or product).node.op_type
        entries.append(Kernel(name_of(product.node), product.node.op_type, integer, runs_as, reason))
    return entries


def integer_share(entries: Sequence[Kernel]) -> IntegerShare:
    return IntegerShare(sum(entry.integer for entry in entries), len(entries))


def _why_float(product: Product) -> str:
    """Return the first condition for an integer kernel that a node does not meet, in words."""
    node = product.node
    source = input_of(node).producer()
    if not product.is_quantized:
        return "its weights are float"
    if product.family not in (Family.CONVOLUTION, Family.MATRIX):
        return f"the CPU provider fuses no integer kernel for {node.op_type}"
    if "DequantizeLinear" not in product.wrappers:
        return "its weights are stored in 8 bits, and turned to float at load"
    if source is None or op(source) != "DequantizeLinear":
        return "its input is not quantized"
    dtype = (optional_input(source, 2) or input_of(source)).dtype
    if dtype is not None and dtype.bitwidth != 8:
        return f"the CPU provider has no kernel for {dtype.name.lower()} activations"
    following = [op(reader) for reader in readers(node.outputs[0])]
    if product.family is Family.CONVOLUTION and (following != ["QuantizeLinear"] or node.outputs[0].is_graph_output()):
        if following in (["Relu"], ["Clip"]):
            return f"a {following[0]} stands between it and its output's quantizer, whose range does not start at zero"
        return "its output is not quantized, or is also read in float"
    bias = optional_input(node, 2)
    if op(node) == "Gemm" and bias is not None:
        if op(bias.producer()) != "DequantizeLinear":
            return "its bias is not int32"
        if (attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)) != (1, 1):
            return "its alpha or beta is not 1"
    if dtype == ir.DataType.INT8:
        return "on x86, int8 activations fuse only where a tensor has one reader; uint8 always does"
    return "the runtime did not fuse its Q/DQ pattern"
