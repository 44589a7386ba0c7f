"""A file that is no usable model gets one line that names the cause and the next step."""

from pathlib import Path

import nets
import onnx
import pytest
from awkward import with_external_data


def refusal(cli, name):
    outcome = cli("quantize-dynamic -o out.onnx --json --quiet", name, code=1)
    assert outcome.json["status"] == "error" and outcome.err.count("\n") == 1 and str(Path(name)) in outcome.err
    return outcome.err


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("yolov8n.pt", b"PK\x03\x04 archive/data.pkl", "yolo export model=yolov8n.pt format=onnx"),
        ("renamed.onnx", b"PK\x03\x04 archive/data.pkl", "PyTorch checkpoint"),
        ("m.safetensors", b'\x10\0\0\0\0\0\0\0{"a":', "no graph"),
        ("m.tflite", b"\x1c\0\0\0TFL3", "tf2onnx"),
        ("m.engine", b"ftrt\0\0", "TensorRT engine"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("m.onnx", b"", "is empty"),
        ("m.onnx", b"<!DOCTYPE html>", "web page"),
        ("m.onnx", nets.classifier().SerializeToString()[:5000], "truncated"),
    ],
    ids=range(9),
)
def test_files_that_are_no_model(cli, tmp_path, name, content, advice):
    (tmp_path / name).write_bytes(content)
    assert advice in refusal(cli, name)


def test_a_missing_file(cli):
    assert "no such file" in refusal(cli, "absent.onnx")


def test_missing_and_truncated_external_data(cli, tmp_path):
    with_external_data(nets.classifier(), tmp_path / "m.onnx")
    (tmp_path / "weights.bin").write_bytes(bytes(10))
    assert "truncated" in refusal(cli, "m.onnx")
    (tmp_path / "weights.bin").unlink()
    assert "'weights.bin' is missing" in refusal(cli, "m.onnx")


@pytest.mark.parametrize("absolute", [False, True])
def test_a_weights_path_that_leaves_the_folder(cli, tmp_path, absolute):
    model = onnx.load(with_external_data(nets.classifier(), tmp_path / "m.onnx"), load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = str(tmp_path / "weights.bin") if absolute else "../weights.bin"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "m.onnx").write_bytes(model.SerializeToString())
    assert "leaves the model's folder" in refusal(cli, "inner/m.onnx")


def test_an_unknown_operator(cli):
    net = nets.Net()
    onnx.save(net.model(net.Warp(net.linear(net.input("x", [1, 8]), 8, 8), domain="acme")), "m.onnx")
    assert "acme:Warp" in refusal(cli, "m.onnx")


@pytest.mark.parametrize(("opset", "advice"), [(99, "too new"), (6, "oldest supported is 7")])
def test_an_opset_out_of_reach(cli, opset, advice):
    model = nets.classifier()
    model.opset_import[0].version = opset
    onnx.save(model, "m.onnx")
    assert advice in refusal(cli, "m.onnx")


def test_subgraphs_nested_past_the_limit(cli):
    graph = None
    for depth in range(19):
        net, leaf = nets.Net(prefix=f"level{depth}"), nets.Net(prefix=f"leaf{depth}")
        output = (
            net.If("flag", then_branch=graph, else_branch=leaf.graph(leaf.Identity("flag")))
            if graph
            else net.Identity("flag")
        )
        graph = net.graph(nets.info(output, [], nets.BOOL))
    graph.input.append(nets.info("flag", [], nets.BOOL))
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9), "m.onnx")
    assert "more than 16 deep" in refusal(cli, "m.onnx")
