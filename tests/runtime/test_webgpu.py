"""ONNX Runtime's real WebGPU provider, on a software Vulkan driver. `make test-webgpu` installs both and runs this."""

import json
from pathlib import Path

import gpu_models
import nets
import numpy as np
import onnx
import onnxruntime as ort
import oracles
import pytest
from llama import Llama, logits_of

import quantkit
from quantkit.backend.plan.gpu_kernels import WEBGPU_KERNELS
from quantkit.runtime.plugins import plugin_devices

pytestmark = pytest.mark.webgpu
PROVIDER = "WebGpuExecutionProvider"


def on_webgpu(model, profile_in=None):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_provider_for_devices(plugin_devices(PROVIDER)[:1], {})
    if profile_in:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_in / "profile")
    return ort.InferenceSession(model.SerializeToString(), options)


def profiled(session):
    events = [event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_text())]
    return [event for event in events if "provider" in event]


def copies(nodes):
    return sum("Memcpy" in node["op_name"] for node in nodes)


def work_on_cpu(nodes):
    """The operators that the CPU ran on floats or as integer products. Shapes and indices are always its work."""

    def is_work(node):
        types = {name for entry in node["input_type_shape"] for name in entry}
        return types & {"float", "float16", "double"} or "Integer" in node["op_name"]

    return {node["op_name"] for node in nodes if node["provider"] != PROVIDER and is_work(node)}


def predicted(model):
    return {each["op"] for each in quantkit.inspect(model, target="webgpu").report["device"]["fallbacks"]}


@pytest.mark.parametrize(("weight_type", "least_db"), [("int8", 33), ("int4", 11), ("float16", 42)])
@pytest.mark.parametrize("llama", [Llama(mask="guarded"), Llama(kv_heads=4, cap=2.0, rope="interleaved", turned=0.5)])
def test_a_decoder_runs_on_the_gpu_with_no_more_copies_than_float(tmp_path, llama, weight_type, least_db):
    quantkit.quantize_dynamic(llama.save(tmp_path / "f"), tmp_path / "q", target="webgpu", weight_type=weight_type)
    sessions = [on_webgpu(each, tmp_path) for each in (llama.model(), onnx.load(tmp_path / "q/model.onnx"))]
    wanted, got = (logits_of(session, [0, 13], [40, 1, 1]) for session in sessions)
    assert oracles.decibels(wanted, got) > least_db
    before, after = map(profiled, sessions)
    assert copies(after) <= copies(before)
    # The runtime prefers the CPU for the angles and the mask, which it makes from integer inputs.
    assert work_on_cpu(after) <= {"Cast", "Cos", "Sin", "Mul", "Gather", "Where"}


@pytest.mark.parametrize("width", [64, 96, 72])
@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("bits", [8, 4])
def test_block_wise_tables_and_products_compute_what_they_do_on_the_cpu(tmp_path, width, is_tied, bits):
    model = gpu_models.in_blocks(gpu_models.tied(width, is_tied), "webgpu", bits)
    [feed] = gpu_models.id_feeds(1)
    session = on_webgpu(model, tmp_path)
    assert oracles.decibels(oracles.run(model, [feed]), session.run(None, feed)[0].ravel()) > 45
    assert not work_on_cpu(profiled(session))


@pytest.mark.parametrize(
    "build",
    [
        nets.classifier,
        nets.detector,
        gpu_models.recurrent,
        lambda: gpu_models.upsampler(opset=22),
        lambda: gpu_models.upsampler(between="Softsign"),
    ],
)
@pytest.mark.parametrize("options", [None, {"target": "webgpu"}, {"weight_type": "float16"}])
def test_inspect_names_the_operators_that_the_provider_leaves_to_the_cpu(tmp_path, build, options):
    model = quantkit.quantize_dynamic(build(), **options).model if options else build()
    session = on_webgpu(model, tmp_path)
    session.run(None, nets.feeds_for(model, 1)[0])
    # The runtime casts float16 for the CPU's kernels.
    assert work_on_cpu(profiled(session)) - {"Cast"} == predicted(model)


def test_inspect_names_the_integer_operators_of_a_model_for_the_cpu(tmp_path):
    model = quantkit.quantize_dynamic(nets.chain(2), target="directml").model
    session = on_webgpu(model, tmp_path)
    session.run(None, nets.feeds_for(model, 1)[0])
    assert predicted(model) == {"QuantizeLinear", "MatMulInteger"}
    assert not any("MatMul" in node["op_name"] for node in profiled(session) if node["provider"] == PROVIDER)


def test_the_table_of_kernels_is_the_providers_own():
    plugin_devices(PROVIDER)
    kernels = ort.capi._pybind_state.get_registered_ep_kernel_defs(PROVIDER)
    kernels = [each for each in kernels if each.domain in ("", "com.microsoft") and "Memcpy" not in each.op_name]
    assert {f"{each.domain}::{each.op_name}".lstrip(":") for each in kernels} == WEBGPU_KERNELS.operators
    for name in filter(onnx.defs.has, WEBGPU_KERNELS.operators):
        ranges = [each.version_range for each in kernels if (each.domain, each.op_name) == ("", name)]
        for opset in (each for each in range(13, 26) if onnx.defs.has(name, each)):
            version = onnx.defs.get_schema(name, opset).since_version
            # A range with no end serves only the version that it starts at.
            is_served = any(first == version or first < version <= last < 1000 for first, last in ranges)
            assert is_served == (opset <= WEBGPU_KERNELS.last_opsets.get(name, opset)), (name, opset)


@pytest.mark.parametrize(("tokens", "is_right"), [(31, True), (32, False)])
def test_the_providers_own_attention_is_wrong_on_long_inputs(tokens, is_right):
    """Once this fails, the webgpu target can trust MultiHeadAttention."""
    net = nets.Net()
    inputs = [net.input(name, [1, tokens, 64]) for name in "qkv"]
    model = net.model(net.MultiHeadAttention(*inputs, num_heads=2, domain="com.microsoft"))
    [feed] = nets.feeds_for(model, 1)
    assert (oracles.decibels(oracles.run(model, [feed]), on_webgpu(model).run(None, feed)[0].ravel()) > 80) == is_right


def test_the_commands_run_on_the_provider(cli):
    onnx.save(nets.classifier(), "m.onnx")
    np.save("x.npy", np.random.default_rng(0).standard_normal((16, 3, 16, 16), "f"))
    for line in ("quantize-dynamic m.onnx -o a.onnx --target webgpu", "quantize m.onnx -o b.onnx --target webgpu"):
        check = cli(f"{line} --data x.npy --provider webgpu --json").json["check"]
        assert not check["simulated"] and check["sqnr_db"] > 35
    assert cli("compare m.onnx a.onnx --data x.npy --provider webgpu --json").json["check"]["sqnr_db"] > 35
    assert "webgpu" in cli("bench m.onnx a.onnx --provider webgpu --runs 2").out
