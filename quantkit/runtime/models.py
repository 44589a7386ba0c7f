"""What the runtime can do for an in-memory model: run it, optimise it, infer its shapes."""

import contextlib
import io

import onnx
import onnx_ir as ir

from quantkit.core.atomic import scratch_folder
from quantkit.runtime.handover import hand_over
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Session, Settings


def open_session(model: ir.Model, runtime: Runtime, label: str, settings: Settings | None = None) -> Session:
    return Session(hand_over(model), runtime, label, settings)


def fused_graph(model: ir.Model, label: str) -> ir.Model:
    """The graph that the CPU provider really runs. Its weights have shapes and types, but cannot be read."""
    with scratch_folder() as folder:
        path = folder / "fused.onnx"
        open_session(model, Runtime(threads=1), label, Settings("fused", arena=False, save_optimized=path))
        return ir.serde.deserialize_model(onnx.load(path, load_external_data=False))


def symbolic_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

    # Its own entry point writes a file into the working folder when it gives up.
    inference = SymbolicShapeInference(int_max=2**31 - 1, auto_merge=True, guess_output_rank=False, verbose=0)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        inference._preprocess(model)
        complete = False
        while inference.run_:
            complete = inference._infer_impl()
    if not complete:
        raise ValueError("some shapes stayed unknown")
    result: onnx.ModelProto = inference.out_mp_
    return result
