"""What a device would take of a model: which nodes, in how many pieces, and which it leaves to the CPU."""

from collections.abc import Mapping

import onnx_ir as ir

from quantkit.backend.plan.checker import Rule, check_target
from quantkit.backend.plan.targets import Target
from quantkit.graph.nodes import KEPT_FLOAT, attribute, input_of, is_constant, name_of, op, operator_of, rank_of
from quantkit.graph.operators import MICROSOFT
from quantkit.graph.weighted import Product, find_products, users_products
from quantkit.report.models import Fallback, Kernel, Offload


def offload(model: ir.Model, target: Target, macs: Mapping[str, int] | None) -> Offload:
    """By the target's rules alone. A node that breaks one counts as left to the CPU."""
    violations = check_target(model, target)
    broken = {each.where: each.text for each in violations}
    # The device starts on none of a model whose shapes it cannot fix.
    shapeless = next((each.text for each in violations if each.rule is Rule.STATIC_SHAPES), None)
    fallbacks, stage, pieces = dict[ir.Node, str](), dict[ir.Node, int](), set[int]()
    for node in model.graph.all_nodes():
        makers = [maker for value in node.inputs if value is not None and (maker := value.producer()) in stage]
        if reason := shapeless or broken.get(name_of(node)) or _missing(node, target):
            fallbacks[node] = reason
        elif operator_of(node).family and (
            bad := [each for each in makers if op(each) == "DequantizeLinear" and each in fallbacks]
        ):
            fallbacks[node] = fallbacks[bad[0]]
        # Each return from the CPU to the device starts another piece.
        stage[node] = max(
            (stage[each] + (each in fallbacks and node not in fallbacks) for each in makers if each), default=0
        )
        if node not in fallbacks and op(node) not in ("QuantizeLinear", "DequantizeLinear"):
            pieces.add(stage[node])
    kept, total = {name_of(node) for node in fallbacks}, sum((macs or {}).values())
    taken = {name: count for name, count in (macs or {}).items() if name not in kept}
    on_integers = {name_of(each.node) for each in find_products(model) if _runs_on_integers(each, target)}
    return Offload(
        100 * sum(taken.values()) / total if total else None,
        100 * sum(count for name, count in taken.items() if name in on_integers) / total if total else None,
        len(pieces),
        [Fallback(name_of(node), node.op_type, reason) for node, reason in fallbacks.items()],
        [name_of(node) for node in stage if node.doc_string == KEPT_FLOAT and node not in fallbacks],
    )


def _missing(node: ir.Node, target: Target) -> str | None:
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
    """QNN: layer_norm_op_builder.cc and resize_op_builder.cc."""
    rank = rank_of(input_of(node)) if op(node) in ("LayerNormalization", "Resize") else None
    if op(node) == "LayerNormalization" and attribute(node, "axis", -1) not in (-1, (rank or 0) - 1):
        return "LayerNormalization over more than the last axis"
    if op(node) == "Resize" and rank == 4 and attribute(node, "mode", "nearest") == "nearest":
        rounding = attribute(node, "nearest_mode", "round_prefer_floor")
        if attribute(node, "coordinate_transformation_mode") == "asymmetric" and rounding in (
            "ceil",
            "round_prefer_floor",
        ):
            return f"nearest Resize that is asymmetric and rounds by {rounding}"
    return None


def _runs_on_integers(product: Product, target: Target) -> bool:
    node = product.node
    reads_quantized = all(op(input_of(node, slot).producer()) == "DequantizeLinear" for slot in (0, 1))
    return product.integer or (reads_quantized and op(node) in target.weighted_ops)


def device_kernels(model: ir.Model, target: Target) -> list[Kernel]:
    """For a device that cannot be asked: a weighted node runs on integers if both of its inputs come from grids."""
    kernels = []
    for product in (each for each in users_products(model) if each.weight is not None):
        integer = _runs_on_integers(product, target)
        reason = "its input is not quantized" if product.is_quantized else "its weights are float"
        kernels.append(Kernel(name_of(product.node), product.node.op_type, integer, None, None if integer else reason))
    return kernels
