"""Write ResNet-18 as ONNX, from the weights of timm/resnet18.a1_in1k on the Hugging Face hub (Apache-2.0)."""

import sys
from typing import Any

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


def resnet18(weights: dict[str, Any]) -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def convolve(x: str, conv: str, norm: str, stride: int = 1) -> str:
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        x = add("Conv", conv, x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return add("BatchNormalization", norm, x, *(f"{norm}.{part}" for part in parts))

    x = add("Relu", "relu", convolve("input", "conv1", "bn1", stride=2))
    x = add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        branch = add("Relu", f"{block}.relu1", convolve(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        branch = convolve(branch, f"{block}.conv2", f"{block}.bn2")
        skip = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride=2) if shrinks else x
        x = add("Relu", f"{block}.relu2", add("Add", f"{block}.add", branch, skip))
    add(
        "Gemm",
        "logits",
        add("Flatten", "flatten", add("GlobalAveragePool", "pool", x)),
        "fc.weight",
        "fc.bias",
        transB=1,
    )

    read = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(array, name) for name, array in sorted(weights.items()) if name in read],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    onnx.save(resnet18(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))), sys.argv[1])
