"""This program builds one TensorRT engine, and writes down what the builder objected to. It needs no GPU.

It runs in a process of its own, because the builder may abort. It imports nothing of quantkit, so that it starts fast.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

# Building needs no GPU, although the builder reports a missing driver as an error.
_NO_DRIVER = "CUDA driver"


def _build(trt: Any, model: str, shapes: dict[str, list[int]]) -> tuple[str | None, str | None]:
    """Build an engine for inputs of these shapes. Return the builder's objection, if any, and the node at fault."""
    errors: list[str] = []

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if severity <= trt.ILogger.ERROR and _NO_DRIVER not in message:
                errors.append(message)

    logger = Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if parser.parse_from_file(model):
        config = builder.create_builder_config()
        config.add_optimization_profile(_profile(builder, network, shapes))
        if builder.build_serialized_network(network, config):
            return None, None
    elif parser.num_errors:
        failure = parser.get_error(0)
        # Where a layer refuses its inputs, the log has the cause, and the parser only calls the node invalid.
        has_logged_cause = bool(errors) and "Error Code" in errors[0]
        objection = errors[0] if has_logged_cause else failure.desc()
        return objection, failure.node_name() or None
    objection = errors[0] if errors else "it gave no reason"
    return objection, None


def _profile(builder: Any, network: Any, shapes: dict[str, list[int]]) -> Any:
    """Return an optimization profile that holds each input to one shape."""
    profile = builder.create_optimization_profile()
    for index in range(network.num_inputs):
        tensor = network.get_input(index)
        shape = shapes[tensor.name]
        profile.set_shape(tensor.name, shape, shape, shape)
        if tensor.is_shape_tensor:
            # Other shapes depend on this input's values. One is valid as a size, a count and an offset alike.
            ones = [1] * math.prod(shape)
            profile.set_shape_input(tensor.name, ones, ones, ones)
    return profile


def _main() -> None:
    """Answer the request on standard input. The answer goes to a file, because the builder's libraries print."""
    import tensorrt_rtx

    request = json.load(sys.stdin)

    def answer(objection: str | None, node: str | None) -> None:
        content = {"version": tensorrt_rtx.__version__, "objection": objection, "node": node}
        Path(request["answer"]).write_text(json.dumps(content), "utf-8")

    # This answer stands if the process does not live to replace it.
    answer("it crashed", None)
    answer(*_build(tensorrt_rtx, request["model"], request["shapes"]))


if __name__ == "__main__":
    _main()
