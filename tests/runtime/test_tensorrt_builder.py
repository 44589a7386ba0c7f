"""TensorRT's real parser and builder judge what is written for them, and the rules that stand in for them."""

import awkward
import nets
import onnx
import pytest
import tensorrt_models

import quantkit
from quantkit.commands import tensorrt_verdict

pytestmark = pytest.mark.tensorrt_builder

MODELS = {
    "classifier": nets.classifier,
    "encoder": nets.encoder,
    "products": tensorrt_models.products,
    "float16": awkward.float16,
    "float16-products": tensorrt_models.float16_products,
    "shared": tensorrt_models.branches_that_share_weights,
    "tied": awkward.tied_embedding,
    "if": awkward.if_with_weights_in_branches,
    "loop": awkward.loop_with_scan_output,
}
# Each form has a function, its options, and whether it is given data.
FORMS = {
    "int8": (quantkit.quantize_static, {}, True),
    "int8-attention": (quantkit.quantize_static, {"op_types": ["Conv", "Gemm", "MatMul"]}, True),
    "fp8": (quantkit.quantize_static, {"weight_type": "fp8"}, True),
    "int4": (quantkit.quantize_dynamic, {"weight_type": "int4", "block_size": 32, "skip": ["repair"]}, False),
    "int4-gptq": (quantkit.quantize, {"weight_type": "int4"}, True),
    "float16": (quantkit.quantize, {"weight_type": "float16"}, True),
    "weights": (quantkit.quantize, {}, False),
}


def inspected(model):
    try:
        return quantkit.inspect(model, target="tensorrt").report
    except quantkit.GateError as error:
        return error.report


def verdicts(cli, monkeypatch, model):
    """Return the report with the builder's verdict, and whether the rules alone pass the model."""
    onnx.save(model, "m.onnx")
    asked = inspected("m.onnx")
    monkeypatch.setattr(tensorrt_verdict, "is_installed", lambda: False)
    predicted = inspected("m.onnx")
    assert predicted["engine"] is None and asked["engine"]["built"] == (not asked["violations"])
    return asked, not predicted["violations"]


# A float16 model cannot be halved again.
PAIRS = [(name, form) for name in MODELS for form in FORMS if not (form == "float16" and name.startswith("float16"))]


@pytest.mark.parametrize(("name", "form"), PAIRS)
def test_an_engine_is_built_from_every_form(cli, monkeypatch, name, form):
    model = MODELS[name]()
    quantize, options, has_data = FORMS[form]
    data = {"data": nets.token_feeds() if name == "encoder" else nets.feeds_for(model, 16)} if has_data else {}
    quantized = quantize(model, target="tensorrt", **options, **data).model
    report, keeps_rules = verdicts(cli, monkeypatch, quantized)
    if form == "int4" and name in ("encoder", "products", "float16-products", "shared"):
        assert "int4" in report["bytes_by_type"]
    assert report["violations"] == [] and keeps_rules


def for_the_cpu(quantize, **options):
    return lambda: quantize(nets.encoder(), data=nets.token_feeds(), **options).model


def lacking_operator():
    net = nets.Net()
    return net.model(net.Det(net.input("x", [2, 3, 3])))


FOREIGN = {
    "float": (nets.classifier, True),
    "own-integers": (tensorrt_models.branches_with_their_own_integers, True),
    "shared-integers": (tensorrt_models.branches_that_share_integers, False),
    "int4": (tensorrt_models.blocks, True),
    "cached-attention": (tensorrt_models.attention_with_a_cache, False),
    "short-block": (tensorrt_models.short_last_block, False),
    "transposed-integers": (tensorrt_models.transposed_integers, False),
    "uint4": (tensorrt_models.unsigned_blocks, False),
    "lacking-operator": (lacking_operator, False),
    "uint8": (for_the_cpu(quantkit.quantize_static, method="minmax"), False),
    "qoperator": (for_the_cpu(quantkit.quantize_static, quant_format="qoperator"), False),
    "dynamic": (for_the_cpu(quantkit.quantize_dynamic), False),
    "matmul-n-bits": (for_the_cpu(quantkit.quantize_dynamic, weight_only=True, weight_type="int4"), False),
}


@pytest.mark.parametrize(("build", "is_taken"), FOREIGN.values(), ids=FOREIGN)
def test_the_rules_give_the_builders_verdict(cli, monkeypatch, build, is_taken):
    report, keeps_rules = verdicts(cli, monkeypatch, build())
    assert report["engine"]["built"] == keeps_rules == is_taken


def test_the_engine_is_built_at_the_given_shapes(cli):
    net = nets.Net()
    onnx.save(net.model(net.Reshape(net.input("x", ["batch", "width"]), [-1, 7])), "m.onnx")
    refused = cli("inspect m.onnx --target tensorrt", code=3)
    assert "REFUSED at x [1, 32]" in refused.out and "--input-shape" in refused.err
    assert "built an engine at x [2, 21]" in cli("inspect m.onnx --target tensorrt --input-shape x=2x21").out
