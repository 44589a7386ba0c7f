"""The rules of DirectML, OpenVINO and the CPU provider. `make test-consumers` holds OpenVINO's to OpenVINO itself."""

import agreement
import awkward
import nets
import numpy as np
import onnx
import oracles
import pytest
from llama import Llama

import quantkit


def left_to_the_cpu(model, target):
    return [each["op"] for each in quantkit.inspect(model, target=target).report["device"]["fallbacks"]]


def at_opset(model, opset):
    model.opset_import[0].version = opset
    model.ir_version = 11
    return model


@pytest.mark.parametrize(("opset", "left"), [(20, set()), (21, set()), (22, {"Conv"}), (23, {"Conv", "Flatten"})])
def test_directml_has_no_kernel_for_an_operator_that_a_later_opset_redefines(opset, left):
    net = nets.Net()
    model = net.model(net.Flatten(net.Relu(net.conv(net.input("x", [1, 3, 8, 8]), 3, 8))))
    assert set(left_to_the_cpu(at_opset(model, opset), "directml")) == left


@pytest.mark.parametrize(("opset", "left"), [(20, []), (21, ["If"])])
def test_directml_has_if_up_to_opset_20(opset, left):
    assert left_to_the_cpu(at_opset(agreement.empty_in_one_branch(), opset), "directml") == left


def test_directml_gets_a_newer_model_in_an_opset_that_it_has():
    model = at_opset(nets.classifier(), 23)
    feeds = nets.feeds_for(model, 32)
    result = quantkit.quantize_static(model, data=feeds, target="directml")
    assert result.model.opset_import[0].version == 20 and not left_to_the_cpu(result.model, "directml")
    assert oracles.sqnr(model, result.model, feeds, simulated=True) > 25


def rms_norm():
    net = nets.Net()
    x = net.RMSNormalization(net.input("x", [2, 16]), np.ones(16))
    return net.model(net.linear(x, 16, 16), opset=23)


@pytest.mark.parametrize(("build", "op"), [(rms_norm, "RMSNormalization"), (awkward.loop_with_scan_output, "Loop")])
def test_a_node_that_directml_lacks_is_a_warning(build, op):
    result = quantkit.quantize_dynamic(build(), target="directml")
    assert op in left_to_the_cpu(result.model, "directml")
    assert any("to the CPU" in each for each in result.report["warnings"])


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("scaled_columns", "Scaler of ai.onnx.ml"),
        ("squeeze_of_a_free_size", "different ranks"),
    ],
)
def test_what_openvino_cannot_compile_breaks_a_rule_and_is_still_quantized(kind, words):
    result = quantkit.quantize_dynamic(agreement.MODELS[kind](), target="openvino")
    (rule,) = agreement.broken_rules(result.model, "openvino")
    assert words in rule and any(words in each for each in result.report["warnings"])


def test_openvino_takes_an_if_that_fixed_sizes_decide():
    assert not agreement.broken_rules(agreement.squeezed_if_single(1), "openvino")


def test_openvino_gets_an_empty_output_in_a_form_that_keeps_its_rank():
    model = agreement.empty_in_one_branch()
    quantized = quantkit.quantize_dynamic(model, target="openvino").model
    assert agreement.broken_rules(model, "openvino") and not agreement.broken_rules(quantized, "openvino")
    feed = {"x": np.ones((1, 4, 16), "f"), "cached": np.array([True])}
    assert oracles.session(quantized).run(None, feed)[1].shape == (0, 4, 16)


def test_openvino_gets_a_copy_between_a_float64_input_and_its_quantizer():
    own, other = (
        quantkit.quantize_static(agreement.float64_input(), random=2, target=target, reduce_range=True).model
        for target in ("openvino", "cpu")
    )
    assert not agreement.broken_rules(own, "openvino") and "float64" in agreement.broken_rules(other, "openvino")[0]


def test_openvino_takes_the_ifs_of_a_decoder_that_is_fused_for_the_cpu_but_not_its_products():
    quantized = quantkit.quantize_dynamic(Llama(blocks=1).model(), reduce_range=True).model
    (rule,) = set(agreement.broken_rules(quantized, "openvino"))
    assert oracles.operators(quantized)["If"] and "MatMulIntegerToFloat" in rule


def test_a_model_that_the_runtime_cannot_load_breaks_the_rules_of_the_cpu():
    net = nets.Net()
    x = net.Mystery(net.linear(net.input("x", [2, 16]), 16, 16), domain="elsewhere")
    (rule,) = agreement.broken_rules(net.model(nets.info(x, [2, 16])), "cpu")
    assert "Mystery" in rule and "--custom-ops" in rule


def test_qnn_calibrates_the_untyped_output_of_an_operator_that_only_the_runtime_has():
    net = nets.Net()
    x = net.FastGelu(net.linear(net.input("x", [1, 4, 16]), 16, 16), domain="com.microsoft")
    model = net.model(nets.info(net.linear(x, 16, 8), [1, 4, 8]))
    feeds = nets.feeds_for(model, 32)
    quantized = quantkit.quantize_static(model, data=feeds, target="qnn").model
    onnx.checker.check_model(quantized)
    assert oracles.sqnr(model, quantized, feeds, simulated=True) > 25


def test_qnn_gets_one_scale_for_a_grouped_transposed_convolution():
    net = nets.Net()
    model = net.model(net.ConvTranspose(net.input("x", [1, 8, 4, 4]), net.weights(8, 4, 2, 2), group=2))
    own, other = (quantkit.quantize_static(model, random=2, target=target).model for target in ("qnn", "openvino"))
    assert not agreement.broken_rules(own, "qnn")
    assert any("one group" in rule for rule in agreement.broken_rules(other, "qnn"))


def test_qnn_leaves_the_cast_of_a_float64_input_to_the_cpu():
    quantized = quantkit.quantize_static(agreement.float64_input(), random=2, target="qnn").model
    assert left_to_the_cpu(quantized, "qnn") == ["Cast"]
