"""What the runtime can do for an in-memory model: run it, optimise it, infer its shapes."""

import subprocess
import sys

import onnx
import onnx_ir as ir

from quantkit.core.atomic import scratch_folder
from quantkit.runtime.handover import hand_over
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import RuntimeFailure, Session, Settings


def open_session(model: ir.Model, runtime: Runtime, label: str, settings: Settings | None = None) -> Session:
    return Session(hand_over(model), runtime, label, settings)


def fused_graph(model: ir.Model, label: str) -> ir.Model:
    """The graph that the CPU provider really runs. Its weights have shapes and types, but cannot be read."""
    with scratch_folder() as folder:
        path = folder / "fused.onnx"
        open_session(model, Runtime(threads=1), label, Settings("fused", arena=False, save_optimized=path))
        return ir.serde.deserialize_model(onnx.load(path, load_external_data=False))


def symbolic_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """By the runtime's own command, in a scratch folder: it writes a file into the working one when it gives up."""
    with scratch_folder() as folder:
        onnx.save(model, folder / "in.onnx")
        line = "-P -m onnxruntime.tools.symbolic_shape_infer --input in.onnx --output out.onnx --auto_merge"
        done = subprocess.run(
            [sys.executable, *line.split()], cwd=folder, capture_output=True, text=True, errors="replace"
        )
        if done.returncode or not (folder / "out.onnx").exists():
            raise RuntimeFailure((done.stderr.strip().splitlines() or ["no message"])[-1])
        return onnx.load(folder / "out.onnx")
