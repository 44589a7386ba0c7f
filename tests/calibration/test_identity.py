"""A calibration serves only its own model, and shards only their own data."""

import shutil
from dataclasses import replace
from pathlib import Path

import nets
import numpy as np
import pytest

import quantkit
from quantkit.calibration.file import encode, read_calibration
from quantkit.graph.fingerprint import semantics
from quantkit.graph.load import load


def softmax_twins():
    for opset in (11, 13):
        net = nets.Net()
        x = net.Softmax(net.conv(net.input("x", [1, 4, 6, 6]), 4, 4), axis=1)
        yield net.model(net.conv(x, 4, 4), opset=opset)


def test_the_same_graph_under_another_opset_is_another_model():
    old, new = softmax_twins()
    content = quantkit.calibrate(old, data=nets.feeds_for(old)).content
    quantkit.quantize_static(old, calibration=content)
    with pytest.raises(quantkit.QuantkitError, match="another model"):
        quantkit.quantize_static(new, calibration=content)


def test_a_file_that_records_no_opset_warns_where_that_matters():
    old, new = softmax_twins()
    first_format = replace(read_calibration(quantkit.calibrate(old, data=nets.feeds_for(old)).content), semantics=None)
    assert (
        "does not record the opset"
        in quantkit.quantize_static(new, calibration=encode(first_format)).report["warnings"][0]
    )


@pytest.mark.parametrize("data", ["samples.npy", "photos --preset imagenet"])
def test_shards_of_other_data_under_the_same_names_do_not_merge(cli, project, data):
    cli(f"calibrate model.onnx --data {data} --shard 1/2 -o one")
    np.save("samples.npy", 2 * np.load("samples.npy"))
    shutil.copy("photos/0.png", "photos/1.png")
    cli(f"calibrate model.onnx --data {data} --shard 2/2 -o two")
    assert "differ in data" in cli("export-table one two --format json -o table", code=1).err


def test_a_version_2_file_opens_whole():
    fixtures = Path(__file__).parents[1] / "fixtures"
    stored = read_calibration(fixtures / "v2.calib")
    assert (stored.version, stored.semantics) == (2, semantics(load(fixtures / "v1.onnx").model))
    assert quantkit.quantize_static(fixtures / "v1.onnx", calibration=fixtures / "v2.calib").report["samples"] == 4
