"""A provider other than the CPU's, for real. `make test-consumers` runs this with onnxruntime-openvino."""

import nets
import pytest

import quantkit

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


@pytest.mark.parametrize("options", [{"quant_format": "qoperator"}, {}, {"target": "openvino"}], ids=str)
def test_the_provider_leaves_nodes_to_the_cpu_if_inspect_says_it_will(cli, options):
    net = nets.Net()
    x = net.Relu(net.linear(net.input("x", [2, 4, 16]), 16, 16))
    model = net.model(net.linear(net.Softsign(x), 16, 8))
    if "quant_format" in options:
        quantkit.quantize_static(model, "q.onnx", random=2, reduce_range=True, **options)
    else:
        quantkit.quantize_dynamic(model, "q.onnx", reduce_range=True, **options)
    predicted = cli("inspect q.onnx --target openvino --json").json["device"]["fallbacks"]
    (result,) = cli(f"bench q.onnx --runs 1 {OPENVINO}").json["results"]
    assert bool(predicted) == bool(result["fallback_nodes"])


def test_a_provider_that_cannot_start_is_an_error(cli, project):
    assert (
        "openvino"
        in cli("bench model.onnx --provider openvino --provider-option device_type=NONSENSE", code=1).err.lower()
    )
