"""The folders that the loaders get for a GPU. `make test-loaders` runs them in the libraries themselves."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import oracles
import pytest
from decoders import Decoder, save_configs, save_texts
from llama import Llama, logits_of
from nets import FLOAT, Net

from quantkit.export.float16_cache import narrow_cache
from quantkit.graph.opset import raise_opset
from quantkit.passes.fusion.fuse import FUSED_OPSET, fuse_in_place
from quantkit.passes.fusion.grouped_attention import GroupedAttention
from quantkit.passes.prepare.prepare import prepared

HALF = onnx.TensorProto.FLOAT16


def edit_json(file, **settings):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | settings))


def js_settings():
    return json.loads(Path("out/config.json").read_text())["transformers.js_config"]


def cache_types(file):
    graph = onnx.load(file).graph
    ends = [value for value in (*graph.input, *graph.output) if value.name.startswith(("past_", "present"))]
    return {value.type.tensor_type.elem_type for value in ends}


@pytest.mark.parametrize(
    ("flags", "suffix", "expected"),
    [
        ("--target webgpu --weight-type int4", "q4f16", {"dtype": "q4f16", "device": "webgpu"}),
        ("--target webgpu --weight-type int4 --activation-type float32", "q4", {"dtype": "q4", "device": "webgpu"}),
        ("--target cuda", "quantized", {"dtype": "q8", "device": "cuda"}),
        ("--weight-type float16", "fp16", {"dtype": "fp16"}),
    ],
)
def test_transformers_js_is_told_the_precision_the_device_and_the_type_of_the_cache(cli, flags, suffix, expected):
    Llama(blocks=1).save(Path("lm"))
    edit_json("lm/config.json", **{"transformers.js_config": {"kv_cache_dtype": {"q4": "float16"}}})
    cli(f"quantize-dynamic lm -o out --loader transformers.js --force {flags}")
    in_float16 = "float32" not in flags
    cache = {"kv_cache_dtype": "float16"} if in_float16 else {}
    assert js_settings() == expected | cache | {"use_external_data_format": {}}
    assert cache_types(f"out/onnx/model_{suffix}.onnx") == {HALF if in_float16 else FLOAT}


def test_a_float16_cache_changes_no_logit_and_is_compared_with_floats(cli):
    Llama(blocks=1).save(Path("lm"))
    save_texts(Path("texts.txt"), count=4)
    cli("quantize-dynamic lm -o plain --target webgpu")
    cli("quantize-dynamic lm -o out --target webgpu --loader transformers.js")
    assert cache_types("plain/model.onnx") == {FLOAT}
    compared = [cli(f"compare lm {name} --data texts.txt --json").json["check"] for name in ("plain", "out")]
    assert compared[0] == compared[1]
    expected = logits_of(oracles.session("lm/model.onnx"), [0, 3], [9, 1, 1])
    assert (
        oracles.decibels(expected, logits_of(oracles.session("out/onnx/model_quantized.onnx"), [0, 3], [9, 1, 1])) > 30
    )


def test_both_branches_of_a_merged_decoder_give_a_float16_cache(cli):
    save_configs(Path("lm"), model_type="llama")
    onnx.save(Decoder(blocks=1).model(merged=True), "lm/decoder_model_merged.onnx")
    cli("quantize-dynamic lm -o out --target webgpu --loader transformers.js")
    file = "out/onnx/decoder_model_merged_quantized.onnx"
    assert cache_types(file) == {HALF}
    [branches] = [node.attribute for node in onnx.load(file).graph.node if node.op_type == "If"]
    assert {value.type.tensor_type.elem_type for branch in branches for value in branch.g.output[1:]} == {HALF}


def test_a_cache_that_one_layer_reads_in_float32_stays_so():
    net = Net()
    keys, values = (net.input(f"past_key_values.0.{part}", [1, 1, "past", 4]) for part in ("key", "value"))
    net.Cast(net.Neg(net.Cast(keys, to=HALF)), to=FLOAT, out="present.0.key")
    net.Neg(values, out="present.0.value")
    model = ir.from_proto(net.model("present.0.key", "present.0.value"))
    narrow_cache(model)
    assert {value.dtype for value in (*model.graph.inputs, *model.graph.outputs)} == {ir.DataType.FLOAT}


@pytest.mark.parametrize(
    ("target", "activations", "is_shared"),
    [("cuda", "float16", True), ("cuda", "float32", False), ("webgpu", "float16", False)],
)
def test_genai_gets_the_provider_and_a_shared_cache_where_that_has_a_kernel(cli, target, activations, is_shared):
    Llama().save(Path("lm"))
    result = cli(f"quantize-dynamic lm -o out --loader genai --target {target} --activation-type {activations}")
    config = json.loads(Path("out/genai_config.json").read_text())
    decoder = config["model"]["decoder"]
    assert [list(entry) for entry in decoder["session_options"]["provider_options"]] == [[target]]
    assert [decoder[key] for key in ("num_hidden_layers", "num_key_value_heads", "head_size")] == [2, 2, 16]
    operators = {node.op_type for node in onnx.load("out/model.onnx").graph.node}
    assert config["search"]["past_present_share_buffer"] == ("GroupQueryAttention" in operators) == is_shared
    assert cache_types("out/model.onnx") == {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(activations))}
    assert "GroupQueryAttention" not in result.err


def test_a_folders_own_genai_config_changes_only_in_its_provider(cli):
    Llama(blocks=1).save(Path("lm"))
    session = {"log_id": "mine", "provider_options": [{"dml": {}}, {"WebGPU": {"validationMode": "full"}}]}
    config = {"model": {"decoder": {"session_options": session}, "context_length": 64}, "search": {"top_k": 7}}
    Path("lm/genai_config.json").write_text(json.dumps(config))
    cli("quantize-dynamic lm -o out --loader genai --target webgpu")
    del session["provider_options"][0]
    assert json.loads(Path("out/genai_config.json").read_text()) == config


@pytest.mark.parametrize(
    ("flags", "warning"),
    [("--target webgpu", "may compute wrongly"), ("--target cuda --activation-type float32", "to the CPU")],
)
def test_a_model_that_comes_with_attention_that_the_provider_runs_badly_draws_a_warning(cli, flags, warning):
    Llama(blocks=1).save(Path("lm"))
    model = prepared(ir.load("lm/model.onnx"), 18)
    raise_opset(model, FUSED_OPSET)
    ir.save(fuse_in_place(model, GroupedAttention(256)).model, "lm/model.onnx")
    warnings = " ".join(cli(f"quantize-dynamic lm -o out --loader genai {flags}").err.split())
    assert "GroupQueryAttention" in warnings and warning in warnings
