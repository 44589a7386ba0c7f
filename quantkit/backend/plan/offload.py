"""This module predicts which nodes a device would take, in how many pieces, and which it would leave to the CPU."""

from collections.abc import Mapping

import onnx_ir as ir

from quantkit.backend.plan.checker import Rule, check_target
from quantkit.backend.plan.gpu_kernels import left_to_cpu
from quantkit.backend.plan.targets import Target
from quantkit.graph.nodes import (
    KEPT_FLOAT,
    attribute,
    input_of,
    is_constant,
    name_of,
    op,
    operator_of,
    opset_of,
    rank_of,
)
from quantkit.graph.operators import MICROSOFT
from quantkit.graph.weighted import Product, find_products, users_products
from quantkit.report.models import Fallback, Kernel, Offload


def offload(model: ir.Model, target: Target, macs: Mapping[str, int] | None) -> Offload:
    """Predict from the target's rules how much of a model runs on the device. `macs` gives each node's work."""
    fallbacks = _fallback_reasons(model, target)
    macs = macs or {}
    on_cpu = {name_of(node) for node in fallbacks}
    on_integers = {name_of(product.node) for product in find_products(model) if _runs_on_integers(product, target)}
    total_macs = sum(macs.values())
    device_macs = 0
    integer_macs = 0
    for name, count in macs.items():
        if name not in on_cpu:
            device_macs += count
            if name in on_integers:
                integer_macs += count
    kept_float = [node for node in model.graph.all_nodes() if node.doc_string == KEPT_FLOAT and node not in fallbacks]
    return Offload(
        100 * device_macs / total_macs if total_macs else None,
        100 * integer_macs / total_macs if total_macs else None,
        _count_pieces(model, fallbacks),
        [Fallback(name_of(node), node.op_type, reason) for node, reason in fallbacks.items()],
        [name_of(node) for node in kept_float],
    )


def _fallback_reasons(model: ir.Model, target: Target) -> dict[ir.Node, str]:
    """Return the nodes that are left to the CPU, each with its reason. A node that breaks a rule counts as one."""
    if target.gpu_kernels:
        return left_to_cpu(model, target.gpu_kernels, target.name)
    violations = check_target(model, target)
    # NOTHING_QUANTIZED is a fault of the whole model. The node that it names can still run on the NPU, in float16.
    broken_rules = {each.where: each.text for each in violations if each.rule is not Rule.NOTHING_QUANTIZED}
    # The device starts on none of a model whose shapes it cannot fix.
    free_shape = next((violation.text for violation in violations if violation.rule is Rule.STATIC_SHAPES), None)
    reasons: dict[ir.Node, str] = {}
    for node in model.graph.all_nodes():
        reason = free_shape or broken_rules.get(name_of(node)) or _why_unsupported(node, target)
        if not reason and target.why_left_to_cpu:
            reason = target.why_left_to_cpu(node, opset_of(model))
        if reason:
            reasons[node] = reason
        elif operator_of(node).family:
            # A layer runs as one kernel with its DequantizeLinear nodes, so it follows them to the CPU.
            for producer in node.predecessors():
                if op(producer) == "DequantizeLinear" and producer in reasons:
                    reasons[node] = reasons[producer]
                    break
    return reasons


def _count_pieces(model: ir.Model, on_cpu: Mapping[ir.Node, str]) -> int:
    """Count the pieces that the device runs. Each return from the CPU to the device starts another."""
    stages: dict[ir.Node, int] = {}
    device_stages = set()
    for node in model.graph.all_nodes():
        stage = 0
        for producer in node.predecessors():
            if producer not in stages:
                continue
            returns_to_device = producer in on_cpu and node not in on_cpu
            stage = max(stage, stages[producer] + 1 if returns_to_device else stages[producer])
        stages[node] = stage
        if node not in on_cpu and op(node) not in ("QuantizeLinear", "DequantizeLinear"):
            device_stages.add(stage)
    return len(device_stages)


def _why_unsupported(node: ir.Node, target: Target) -> str | None:
    """Return a sentence that says that the target lacks this node's operator, or None if it has it."""
    if target.npu_ops and op(node) not in target.npu_ops and not all(map(is_constant, node.inputs)):
        return f"{target.name} has no {node.op_type}"
    if op(node) in target.missing_ops or (node.domain == MICROSOFT and not target.has_runtime_ops):
        return f"{target.name} has no {node.op_type}"
    if target.npu_ops and (form := _refused_by_the_npu(node)):
        return f"{target.name} has no {form}"
    if node.domain not in ("", MICROSOFT) and not target.qoperator:
        return f"{target.name} has no operators of {node.domain}"
    return None


def _refused_by_the_npu(node: ir.Node) -> str | None:
    """Describe the node if QNN has its operator but not these settings.

    The rules are those of QNN's layer_norm_op_builder.cc and resize_op_builder.cc.
    """
    if op(node) == "Cast" and ir.DataType.DOUBLE in (input_of(node).dtype, node.outputs[0].dtype):
        return "float64"
    if op(node) == "LayerNormalization":
        last_axis = (rank_of(input_of(node)) or 0) - 1
        if attribute(node, "axis", -1) not in (-1, last_axis):
            return "LayerNormalization over more than the last axis"
    if op(node) == "Resize" and rank_of(input_of(node)) == 4 and attribute(node, "mode", "nearest") == "nearest":
        rounding = attribute(node, "nearest_mode", "round_prefer_floor")
        is_asymmetric = attribute(node, "coordinate_transformation_mode") == "asymmetric"
        if is_asymmetric and rounding in ("ceil", "round_prefer_floor"):
            return f"nearest Resize that is asymmetric and rounds by {rounding}"
    return None


def _runs_on_integers(product: Product, target: Target) -> bool:
    """Return whether this is an integer operator, or one that the target fuses with its two DequantizeLinears."""
    node = product.node
    producers = [input_of(node, slot).producer() for slot in (0, 1)]
    if target.built_by_tensorrt and producers[1] is not None and op(producers[1]) == "Transpose":
        # TensorRT moves a DequantizeLinear past the Transpose of a tied weight.
        producers[1] = input_of(producers[1]).producer()
    reads_quantized = all(op(producer) == "DequantizeLinear" for producer in producers)
    return product.integer or (reads_quantized and op(node) in target.weighted_ops)


def device_kernels(model: ir.Model, target: Target) -> list[Kernel]:
    """Predict whether each layer gets an integer kernel, for a device that cannot be asked."""
    kernels = []
    for product in users_products(model):
        if product.weight is None:
            continue
        is_integer = _runs_on_integers(product, target)
        if is_integer:
            reason = None
        elif product.is_quantized:
            reason = "its input is not quantized"
        else:
            reason = "its weights are float"
        kernels.append(Kernel(name_of(product.node), product.node.op_type, is_integer, None, reason))
    return kernels
