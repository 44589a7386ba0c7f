"""What is written for webgpu and cuda, judged on the CPU provider. The real WebGPU provider has tests of its own."""

import json

import gpu_models
import nets
import onnx
import oracles
import pytest
from llama import Llama, logits_of

import quantkit


def block_bits(model):
    """Each block-wise node's operator and bits, in order."""
    nodes = [node for node in model.graph.node if node.op_type in ("MatMulNBits", "GatherBlockQuantized")]
    return [(node.op_type, onnx.helper.get_node_attr_value(node, "bits")) for node in nodes]


def stored_bytes(model):
    return sum(array.nbytes for array in oracles.constants(model).values())


# In blocks of 32, these rows fill an even number, an odd number, and a short last block.
@pytest.mark.parametrize("width", [64, 96, 72])
@pytest.mark.parametrize(("bits", "least_db"), [(8, 38), (4, 15)])
def test_a_table_is_stored_in_blocks_once_even_if_a_product_reads_it(width, bits, least_db):
    sizes = []
    for is_tied in (True, False):
        model = gpu_models.tied(width, is_tied)
        result = gpu_models.in_blocks(model, "cuda", bits)
        assert block_bits(result) == [("GatherBlockQuantized", bits), ("MatMulNBits", bits), ("MatMulNBits", bits)]
        assert oracles.sqnr(model, result, gpu_models.id_feeds()) > least_db
        sizes.append(stored_bytes(result))
    assert sizes[0] < 0.85 * sizes[1]


def test_a_tied_weight_of_a_4_bit_model_keeps_8_bits_and_a_plan_replays_that(tmp_path):
    model, plan = gpu_models.tied(64), tmp_path / "plan.json"
    options = {"target": "webgpu", "weight_type": "int4"}
    result = quantkit.quantize_dynamic(model, save_plan=plan, **options).model
    assert block_bits(result) == [("GatherBlockQuantized", 8), ("MatMulNBits", 4), ("MatMulNBits", 8)]
    assert "8-bit" in json.loads(plan.read_text())["nodes"].values()
    assert quantkit.quantize_dynamic(model, plan=plan, **options).model.graph == result.graph


@pytest.mark.parametrize(
    ("target", "llama", "attention"),
    [
        ("webgpu", Llama(mask="guarded"), "Softmax"),
        ("webgpu", Llama(kv_heads=4, cap=2.0, rope="interleaved", turned=0.5), "Softmax"),
        ("cuda", Llama(), "MultiHeadAttention"),
    ],
)
def test_a_decoder_gets_only_operators_that_the_provider_has(tmp_path, target, llama, attention):
    folder = llama.save(tmp_path / "float")
    report = quantkit.quantize_dynamic(folder, tmp_path / "q", target=target).report
    result = onnx.load(tmp_path / "q/model.onnx")
    operators = oracles.operators(result)
    assert (operators[attention], operators["RotaryEmbedding"], operators["SimplifiedLayerNormalization"]) == (2, 4, 5)
    assert not {"Attention", "If", "MatMulInteger", "IsNaN"} & set(operators) and not report["warnings"]
    assert {each.domain: each.version for each in result.opset_import}[""] == 21
    wanted, got = (logits_of(oracles.session(each), [0, 3], [6, 1, 2]) for each in (llama.model(), result))
    assert oracles.decibels(wanted, got) > 33


@pytest.mark.parametrize(("options", "dtype"), [({}, "float16"), ({"activation_type": "float32"}, "float32")])
def test_scales_and_convolutions_have_the_type_of_the_activations(options, dtype):
    model = nets.classifier()
    result = quantkit.quantize_dynamic(model, target="webgpu", **options).model
    constants = oracles.constants(result)
    slots = {"Conv": 1, "MatMulNBits": 2}
    read = [constants[node.input[slots[node.op_type]]] for node in result.graph.node if node.op_type in slots]
    assert len(read) > 2 and {array.dtype.name for array in read} == {dtype}
    assert oracles.sqnr(model, result, nets.feeds_for(model)) > 35


@pytest.mark.parametrize(("target", "dtype"), [("webgpu", "float32"), ("cuda", "float16")])
def test_a_node_stays_float32_if_only_then_the_provider_runs_it(target, dtype):
    result = quantkit.quantize_dynamic(gpu_models.recurrent(), target=target).model
    [lstm] = [node for node in result.graph.node if node.op_type == "LSTM"]
    assert oracles.constants(result)[lstm.input[1]].dtype == dtype


def test_what_is_left_to_the_cpu_is_named_and_a_late_opset_is_lowered_to_avoid_it():
    def on_cpu(model, target):
        return [each["reason"] for each in quantkit.inspect(model, target=target).report["device"]["fallbacks"]]

    model = gpu_models.upsampler(opset=22, between="Softsign")
    assert on_cpu(model, "webgpu") == ["webgpu has no Softsign", "webgpu has no ConvTranspose after opset 21"]
    assert on_cpu(model, "cuda") == []
    result = quantkit.quantize_dynamic(model, target="webgpu")
    assert on_cpu(result.model, "webgpu") == ["webgpu has no Softsign"]
    assert any("leaves 1 node to the CPU" in each for each in result.report["warnings"])


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("quantize-static --random 4", "Use quantize-dynamic"),
        ("quantize-dynamic --weight-type uint8", "int8, int4 or float16"),
        ("quantize-dynamic --activation-type uint8", "float16 or float32"),
        ("quantize-dynamic --per-tensor", "Drop"),
        ("quantize --method entropy", "calibrated scales"),
    ],
)
def test_options_for_integer_kernels_are_refused(cli, line, advice):
    onnx.save(gpu_models.tied(64), "m.onnx")
    assert advice in " ".join(cli(f"{line} m.onnx -o q.onnx --target webgpu", code=2).err.split())


@pytest.mark.parametrize("shape", [[2, 3, 16], [2, 2, 3, 8]])
def test_a_rotary_embedding_with_angles_for_each_token_turns_the_same_at_either_rank(shape):
    net = nets.Net()
    x = net.linear(net.input("x", shape), shape[-1], shape[-1])
    turned = net.RotaryEmbedding(x, net.input("cos", [2, 3, 4]), net.input("sin", [2, 3, 4]), num_heads=2)
    model = net.model(net.linear(turned, shape[-1], 32), opset=23)
    result = quantkit.quantize_dynamic(model, target="webgpu").model
    assert oracles.sqnr(model, result, nets.feeds_for(model)) > 35


def test_quantize_gives_layers_8_bits_until_a_gate_holds():
    model, feeds = gpu_models.tied(64, is_tied=False), gpu_models.id_feeds(16)
    result = quantkit.quantize(model, data=feeds, target="webgpu", weight_type="int4", min_sqnr=30).model
    assert oracles.sqnr(model, result, feeds) > 30 and 8 in dict(block_bits(result)).values()


@pytest.mark.parametrize(("target", "count"), [("webgpu", 0), ("cuda", 1)])
def test_a_models_own_attention_is_spelled_out_where_it_has_no_kernel(target, count):
    net = nets.Net()
    x = net.input("x", [2, 5, 32])
    operands = [net.linear(x, 32, width) for width in (32, 16, 16)]
    model = net.model(net.Attention(*operands, q_num_heads=4, kv_num_heads=2, is_causal=1), opset=23)
    result = quantkit.quantize_dynamic(model, target=target).model
    assert oracles.operators(result)["Attention"] == count
    if count and oracles.RELEASE <= (1, 24):
        pytest.skip("only the form was checked: this ONNX Runtime's CPU kernel gives NaN in float16")
    assert oracles.sqnr(model, result, nets.feeds_for(model)) > 35


@pytest.mark.parametrize(("target", "count"), [("webgpu", 0), ("cuda", 1)])
def test_a_tensor_is_filled_by_an_operator_that_the_provider_has(target, count):
    net = nets.Net()
    x = net.linear(net.input("x", ["batch", 32]), 32, 32)
    threes = net.ConstantOfShape(net.Shape(x), value=onnx.helper.make_tensor("value", nets.FLOAT, [1], [3]))
    model = net.model(net.linear(net.Concat(x, threes, axis=1), 64, 8))
    result = quantkit.quantize_dynamic(model, target=target).model
    assert oracles.operators(result)["ConstantOfShape"] == count
    assert oracles.sqnr(model, result, nets.feeds_for(model)) > 35
