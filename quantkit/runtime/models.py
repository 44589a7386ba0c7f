"""Ask the runtime to run an in-memory model, to optimise it, or to infer its shapes."""

import subprocess
import sys
import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.core.events import note
from quantkit.files.atomic import scratch_folder
from quantkit.runtime.handover import hand_over, hand_over_in_file, needs_file
from quantkit.runtime.protos import deserialised
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import RuntimeFailure, Session, Settings

# The CPU provider drops a Relu before any QuantizeLinear to fp8, as if fp8 had no negative numbers.
_KEEPS_RELU = {"optimization.disable_specified_optimizers": "ReluQuantRewrite"}


def open_session(model: ir.Model, runtime: Runtime, label: str, settings: Settings | None = None) -> Session:
    """Open a session of an in-memory model. `label` names the model in messages."""
    # A session with fewer optimisations serves an analysis, and is not the model as it is deployed.
    is_whole = settings is None or settings.optimize == "all"
    if runtime.name == "qnn" and not (is_whole and _has_quantize_nodes(model)):
        note("The float model runs on the CPU, and only the quantized one on the NPU.")
        runtime = Runtime(threads=runtime.threads)
    if any(value.dtype == ir.DataType.FLOAT8E4M3FN for value in model.graph.initializers.values()):
        settings = settings or Settings()
        settings = replace(settings, config={**settings.config, **_KEEPS_RELU})
    if needs_file(model):
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(scratch_folder())
            session = Session(hand_over_in_file(model, folder), runtime, label, settings)
            # Elsewhere the folder can be deleted at once, since a mapping outlives its file's name.
            if sys.platform == "win32":
                weakref.finalize(session, _unmap_and_clean, vars(session), cleanup.pop_all())
            return session
    return Session(hand_over(model), runtime, label, settings)


def _unmap_and_clean(attributes: dict[str, object], cleanup: ExitStack) -> None:
    """Delete a spent session's folder. A finalizer runs while the attributes still map its file, so they go first."""
    attributes.clear()
    cleanup.close()


def _has_quantize_nodes(model: ir.Model) -> bool:
    return any(node.op_type == "QuantizeLinear" for node in model.graph)


def fused_graph(model: ir.Model, label: str) -> ir.Model:
    """Return the graph that the CPU provider really runs. Its weights have shapes and types, but cannot be read."""
    with scratch_folder() as folder:
        path = folder / "fused.onnx"
        open_session(model, Runtime(threads=1), label, Settings("fused", arena=False, save_optimized=path))
        return deserialised(onnx.load(path, load_external_data=False))


def symbolic_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with the shapes that the runtime's symbolic shape inference finds.

    The tool runs as a subprocess in a scratch folder, because it writes a file into the working folder when it gives
    up.
    """
    with scratch_folder() as folder:
        onnx.save(model, folder / "in.onnx")
        arguments = "-P -m onnxruntime.tools.symbolic_shape_infer --input in.onnx --output out.onnx --auto_merge"
        process = subprocess.run(
            [sys.executable, *arguments.split()], cwd=folder, capture_output=True, text=True, errors="replace"
        )
        if process.returncode or not (folder / "out.onnx").exists():
            raise RuntimeFailure((process.stderr.strip().splitlines() or ["no message"])[-1])
        return onnx.load(folder / "out.onnx")


@cache
def kernels_saturate() -> bool:
    """Return whether this CPU clips sums of uint8 x int8 products, as x86 does without VNNI or AMX.

    The runtime multiplies matrices of the largest values, and the result is compared with the exact one.
    """
    left = ir.val("left", ir.DataType.UINT8, (4, 64))
    right = ir.val("right", const_value=ir.tensor(np.full((64, 16), 127, np.int8), name="right"))
    node = ir.node("MatMulInteger", [left, right], outputs=[ir.val("sums", ir.DataType.INT32)])
    graph = ir.Graph([left], node.outputs, nodes=[node], initializers=[right], opset_imports={"": 13}, name="probe")
    session = open_session(ir.Model(graph, ir_version=7), Runtime(threads=1), "a probe of this CPU")
    sums = session.run({"left": np.full((4, 64), 255, np.uint8)})["sums"]
    exact_sum = 64 * 255 * 127
    return bool((sums != exact_sum).any())
