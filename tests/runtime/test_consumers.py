"""Other runtimes read what we write. `make test-consumers` installs them and runs this."""

import agreement
import nets
import numpy as np
import onnx
import oracles
import pytest
from llama import Llama, logits_of

import quantkit
from quantkit.backend.plan.checker import Rule
from quantkit.backend.plan.openvino_rules import CONVERTED_OPERATORS, LACKING_OPERATORS

pytestmark = pytest.mark.consumers


@pytest.mark.parametrize(
    "build", [nets.classifier, nets.detector, lambda: nets.encoder(length=8), lambda: nets.same_sign("plain")]
)
def test_openvino_runs_its_targets_models_as_accurately(build, tmp_path):
    import openvino

    model, path = build(), tmp_path / "q.onnx"
    quantkit.quantize_static(model, path, data=nets.feeds_for(model, 32), target="openvino")
    compiled, feeds = (
        openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}),
        nets.feeds_for(model, seed=1),
    )
    outputs = np.concatenate([compiled(feed)[0].ravel() for feed in feeds])
    assert oracles.decibels(oracles.run(model, feeds), outputs) > oracles.sqnr(model, path, feeds, simulated=True) - 1
    precisions = [node.get_rt_info()["runtimePrecision"].astype(str) for node in compiled.get_runtime_model().get_ops()]
    assert {"u8", "i8"} & set(precisions)


def compiled_by_openvino(model):
    """Return the compiled model, or None if OpenVINO refuses it."""
    import openvino

    core = openvino.Core()
    # Its dynamic quantization and its 8-bit cache would add errors of their own.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "INFERENCE_NUM_THREADS": 1}
    try:
        return core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)
    except RuntimeError:
        return None


QOPERATOR = {"quant_format": "qoperator", "per_channel": False}
FORMS = {
    "float": lambda model: model,
    "static": lambda model: quantkit.quantize_static(model, random=2, target="openvino").model,
    "dynamic": lambda model: quantkit.quantize_dynamic(model, target="openvino").model,
    "qoperator for the cpu": lambda model: quantkit.quantize_static(model, random=2, **QOPERATOR).model,
    "dynamic for the cpu": lambda model: quantkit.quantize_dynamic(model).model,
    "blocks for the cpu": lambda model: quantkit.quantize_dynamic(model, weight_only=True).model,
}


# The rules miss these. Functions are inlined when a model is loaded, and ranks are lost behind the runtime's operators.
UNSEEN = {("local_function", "float"), *(("squeeze_of_a_free_size", form) for form in FORMS if "cpu" in form)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", agreement.MODELS)
def test_inspect_passes_what_openvino_compiles_and_nothing_else(kind, form, request):
    request.applymarker(pytest.mark.xfail((kind, form) in UNSEEN, reason="the rules cannot see the cause", strict=True))
    model = FORMS[form](agreement.MODELS[kind]())
    # That rule is about wrong sums on older CPUs, which no compiler reports.
    broken = set(agreement.broken_rules(model, "openvino")) - {Rule.SEVEN_BITS.value}
    # Such a model compiles, and a test below shows that it computes wrongly.
    broken = {rule for rule in broken if "MatMulIntegerToFloat" not in rule}
    assert (compiled_by_openvino(model) is None) == bool(broken)


@pytest.mark.parametrize("outputs", [8, 16])
def test_openvino_refuses_or_misreads_a_qlinearconv_with_a_scale_for_each_channel(outputs):
    net = nets.Net()
    weights = net.weights(outputs, 8, 1, 1) * np.geomspace(0.1, 1, outputs, dtype="f").reshape(-1, 1, 1, 1)
    model = net.model(net.Relu(net.Conv(net.input("x", [1, 8, 4, 4]), weights)))
    feeds = nets.feeds_for(model)
    quantized = quantkit.quantize_static(
        model, data=feeds, quant_format="qoperator", op_types=["Conv"], target="vnni"
    ).model
    assert any("for each channel" in rule for rule in agreement.broken_rules(quantized, "openvino"))
    compiled = compiled_by_openvino(quantized)
    assert compiled is None or oracles.decibels(oracles.run(model, feeds[:1]), compiled(feeds[0])[0].ravel()) < 10


def test_openvino_lacks_the_operators_that_the_rules_say_it_does():
    import openvino
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    listed = {("", name) for name in LACKING_OPERATORS}
    for schema in get_all_operator_schema():
        if schema.domain in CONVERTED_OPERATORS and schema.name not in CONVERTED_OPERATORS[schema.domain]:
            listed.add((schema.domain, schema.name))
    for domain, name in sorted(listed):
        net = nets.Net()
        model = net.model(net.Relu(net.input("x", [2, 2])), opset=23)
        model.graph.node[0].op_type, model.graph.node[0].domain = name, domain
        model.opset_import.extend([onnx.helper.make_opsetid(domain, 1)] if domain else [])
        with pytest.raises(RuntimeError, match="No conversion rule"):
            openvino.Core().read_model(model.SerializeToString())


class OpenVinoSession:
    """This runs a model in OpenVINO through the two calls of ONNX Runtime's that `logits_of` makes."""

    def __init__(self, model):
        self.get_inputs = oracles.session(model).get_inputs
        self.compiled = compiled_by_openvino(model)

    def run(self, _, feed):
        return list(self.compiled(feed).to_tuple())


@pytest.mark.parametrize("options", [{"target": "openvino"}, {"weight_only": True}, {"skip": ["fuse"]}, {}], ids=str)
def test_openvino_computes_a_decoder_rightly_if_inspect_passes_it(options):
    model = Llama(blocks=1).model()
    quantized = quantkit.quantize_dynamic(model, **options).model
    expected = logits_of(oracles.session(model), [0], [8, 1])
    actual = logits_of(OpenVinoSession(quantized), [0], [8, 1])
    broken = set(agreement.broken_rules(quantized, "openvino")) - {Rule.SEVEN_BITS.value}
    assert (oracles.decibels(expected, actual) < 20) == bool(broken)


def test_tvm_imports_a_qdq_model_and_matches_the_runtime():
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    model = nets.classifier((1, 3, 16, 16))
    quantized = quantkit.quantize_static(model, data=nets.feeds_for(model, 16)).model
    machine = tvm.relax.VirtualMachine(
        tvm.compile(from_onnx(onnx.shape_inference.infer_shapes(quantized)), "llvm"), tvm.cpu()
    )
    feeds = nets.feeds_for(model, seed=1)
    outputs = np.concatenate([machine["main"](tvm.runtime.tensor(feed["x"])).numpy().ravel() for feed in feeds])
    assert oracles.decibels(oracles.run(quantized, feeds, simulated=True), outputs) > 50
