"""A scale for each token, and what goes with it."""

import nets
import numpy as np
import oracles
import pytest
from decoders import Decoder
from llama import Llama

import quantkit
from quantkit.algorithms.gptq import Gptq
from quantkit.algorithms.mixed_precision import mixed_bits
from quantkit.backend.context import open_context
from quantkit.backend.emit import row_scales
from quantkit.backend.plan.scheme import choose_scheme
from quantkit.backend.plan.selection import Selection
from quantkit.backend.plan.weight_formats import WeightFormat
from quantkit.calibration.methods import RangeMethod
from quantkit.core.types import Sample
from quantkit.data.dataset import Dataset
from quantkit.graph.load import load
from quantkit.graph.save import to_proto
from quantkit.numerics.blocks import quantize_blocks
from quantkit.numerics.formats import INT4, Granularity, TensorFormat
from quantkit.numerics.tokens import Rows
from quantkit.pipeline.algorithms import builder_for
from quantkit.pipeline.calibration import calibrated_draft
from quantkit.pipeline.ranges import Ranges
from quantkit.runtime.providers import Runtime


@pytest.mark.parametrize("opset", [13, 18])
def test_one_huge_token_does_not_cost_the_others_their_precision(opset):
    net = nets.Net()
    model = net.model(net.MatMul(net.input("x", [1, 8, 32]), net.weights(32, 64)), opset=opset)
    [feed] = nets.feeds_for(model, 1)
    feed["x"][0, 0] *= 300
    feed["x"][0, 1] = 0

    def sqnr(**options):
        return oracles.decibels(
            *(oracles.run(each, [feed])[64:] for each in (model, quantkit.quantize_dynamic(model, **options).model))
        )

    assert sqnr() > 35 and sqnr(skip=["token-scales"]) < 10


@pytest.mark.parametrize("is_rectified", [False, True])
def test_wide_rows_get_the_same_scales_without_a_copy(is_rectified, monkeypatch):
    net = nets.Net()
    x = net.input("x", [2, 8, 1024])
    model = net.model(net.MatMul(net.Gelu(x) if is_rectified else x, net.weights(1024, 16)), opset=20)
    feeds = nets.feeds_for(model, 1)
    feeds[0]["x"][0, 0] = -np.abs(feeds[0]["x"][0, 0])
    feeds[0]["x"][0, 1] = 0
    wide = quantkit.quantize_dynamic(model).model
    monkeypatch.setattr(row_scales, "_WIDE_ROW", 2048)
    narrow = quantkit.quantize_dynamic(model).model
    assert [oracles.operators(each)["ReduceMin"] for each in (wide, narrow)] == [1, 0]
    assert np.array_equal(oracles.run(wide, feeds), oracles.run(narrow, feeds))


def test_an_eight_bit_sibling_of_four_bit_layers_keeps_its_token_scales(monkeypatch):
    def smallest(errors, share):
        return {min(errors, key=lambda weight: weight.const_value.size)}

    # The keys then keep 8 bits, beside queries that are larger and so decide the smoothing.
    monkeypatch.setattr(mixed_bits, "_worst_within_budget", smallest)
    # Fixed ranges are measured, as they are for a model whose output layer is tied.
    monkeypatch.setattr("quantkit.pipeline.calibration._stress_for", lambda plan, feeds: list(feeds))
    result = quantkit.quantize_dynamic(Llama(blocks=1).model(), weight_only=True, weight_type="int4", random=4)
    nodes = result.model.graph.node
    block_inputs = {node.input[0] for node in nodes if node.op_type == "MatMulNBits"}
    assert any(node.op_type == "Div" and node.input[0] in block_inputs for node in nodes)
    assert not any(node.op_type == "QuantizeLinear" and node.input[0] in block_inputs for node in nodes)


def test_an_encoder_keeps_its_products_for_q_k_and_v_apart():
    result = quantkit.quantize_dynamic(nets.encoder(heads=4))
    assert result.report["fused"]["attention"] and not oracles.operators(result.model)["Split"]


def test_smoothing_across_rms_norm_gates_and_a_tied_table_keeps_what_the_model_computes(monkeypatch):
    monkeypatch.setattr("quantkit.algorithms.smoothquant.tokens._PRICE_OF_A_NODE", 0)
    model = Decoder().model(cached=False)
    feeds = [
        {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        for ids in np.random.default_rng(0).integers(64, size=(8, 1, 20))
    ]
    context = open_context(load(model), choose_scheme("dynamic", {}), Selection(), Runtime())
    samples = [Sample(index, ("",), feed.copy) for index, feed in enumerate(feeds)]
    draft, _ = builder_for(context.scheme).rewrite(
        calibrated_draft(context, Ranges(RangeMethod()), "model.onnx", Dataset(samples))
    )
    assert sum("smoothed" in name for name in draft.rows) >= 7
    assert oracles.sqnr(model, to_proto(draft.model), feeds) > 90


def test_a_layer_of_any_width_is_compensated(monkeypatch):
    monkeypatch.setattr("quantkit.algorithms.gptq._WIDEST_PART", 256)
    rng = np.random.default_rng(0)
    rows, matrix = (
        rng.standard_normal((2000, 40), "f") @ rng.standard_normal((40, 600), "f"),
        rng.standard_normal((8, 600), "f"),
    )
    form = WeightFormat(None, TensorFormat(INT4, Granularity.BLOCK, block_size=32), "full")
    fitted, plain = Gptq.of_rows(Rows(rows)).quantize(matrix, form), quantize_blocks(matrix, form.format)
    errors = [np.square(rows @ (each.dequantized()[:, :600] - matrix).T).sum() for each in (fitted, plain)]
    assert errors[0] < 0.4 * errors[1]
