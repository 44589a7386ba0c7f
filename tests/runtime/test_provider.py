"""A provider other than the CPU's, for real. `make test-consumers` runs this with onnxruntime-openvino."""

import pytest

pytestmark = pytest.mark.consumers

OPENVINO = "--provider openvino --provider-option device_type=CPU --json"


def test_every_command_runs_on_the_provider(cli, project):
    assert cli(f"calibrate model.onnx --data samples.npy -o m.calib {OPENVINO}").json["samples"] == 20
    check = cli(f"quantize-static model.onnx --data samples.npy --target openvino -o q.onnx {OPENVINO}").json["check"]
    assert not check["simulated"] and check["sqnr_db"] > 30
    cli(f"quantize-dynamic model.onnx --target openvino -o d.onnx {OPENVINO}")
    assert cli(f"compare model.onnx q.onnx --data samples.npy {OPENVINO}").json["check"]["sqnr_db"] > 30


def test_bench_counts_the_nodes_that_fall_back(cli, project):
    cli("quantize-static model.onnx --data samples.npy --target openvino -o qdq.onnx")
    cli("quantize-static model.onnx --data samples.npy --quant-format qoperator -o fused.onnx")
    outcome = cli(f"bench qdq.onnx fused.onnx --runs 2 {OPENVINO}")
    whole, partly = (row["fallback_nodes"] for row in outcome.json["results"])
    assert whole == 0 < partly and "fell back" in outcome.err


def test_a_provider_that_cannot_start_is_an_error(cli, project):
    assert (
        "openvino"
        in cli("bench model.onnx --provider openvino --provider-option device_type=NONSENSE", code=1).err.lower()
    )
