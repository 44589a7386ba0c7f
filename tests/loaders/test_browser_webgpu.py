"""Small models in Transformers.js on WebGPU: in float32 in Chromium, and in float16 on Chromium's Dawn in Node."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import nets
import numpy as np
import onnx
import oracles
import pytest
from decoders import Decoder, save_configs
from llama import Llama

import quantkit

pytestmark = [pytest.mark.loaders, pytest.mark.timeout(1200)]

# WebGPU has other shaders from 32 tokens on.
TOKENS = 40
IDS = np.random.default_rng(0).integers(3, 64, (2, TOKENS))
# The second text is padded, on the left.
MASK = np.int64(np.arange(TOKENS) >= np.array([[0], [5]]))
HEAVY = ("MatMul", "Gemm", "Attention", "Softmax", "Normalization", "RotaryEmbedding", "GatherBlockQuantized", "Gelu")
# Each place, model and type of weights has a type of activations, and the SQNR that the GPU's arithmetic must keep.
CASES = {
    ("chromium", "decoder", "int4"): ("float32", 70),
    ("chromium", "encoder", "int8"): ("float32", 70),
    ("chromium", "translator", "int8"): ("float32", 70),
    ("dawn", "decoder", "int4"): ("float16", 40),
    ("dawn", "decoder", "float16"): ("float16", 40),
    ("dawn", "encoder", "int8"): ("float16", 40),
    ("dawn", "translator", "int8"): ("float16", 40),
}


def save_decoder(folder):
    Llama(window=6).save(folder, save_as_external_data=True, location="model.onnx_data")


def save_encoder(folder):
    save_configs(folder, model_type="bert")
    onnx.save(nets.encoder(width=64, heads=4), folder / "model.onnx")


def save_translator(folder):
    sizes = {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 1, "encoder_attention_heads": 1}
    save_configs(folder, model_type="marian", is_encoder_decoder=True, decoder_start_token_id=1, **sizes)
    net = nets.Net(5)
    embedded = net.Gather(net.weights(64, 32, fan_in=1), net.input("input_ids", ["batch", "source"], nets.INT64))
    onnx.save(net.model(net.linear(embedded, 32, 32, out="last_hidden_state")), folder / "encoder_model.onnx")
    decoder = Decoder(blocks=1).model(crossed=True, merged=True)
    # Optimum's decoders of this kind take no mask for their own tokens, and Transformers.js gives them none.
    ones = nets.Net(prefix="ones.")
    length = ones.Add(ones.Shape("past_key_values.0.decoder.key", start=2, end=3), ones.Shape("input_ids", start=1))
    ones.Expand(1, ones.Concat(ones.Shape("input_ids", end=1), length, axis=0), out="attention_mask")
    del decoder.graph.input[1]
    decoder.graph.initializer.extend(ones.constants)
    for node in reversed(ones.nodes):
        decoder.graph.node.insert(0, node)
    onnx.save(decoder, folder / "decoder_model_merged.onnx")


MODELS = {
    "decoder": (save_decoder, "AutoModelForCausalLM"),
    "encoder": (save_encoder, "AutoModel"),
    "translator": (save_translator, "AutoModelForSeq2SeqLM"),
}


def in_transformers_js(place, models, kinds):
    """Run the folders of `models` that `kinds` names, each with its class."""
    jobs = [{"folder": name, "kind": kind, "ids": IDS.tolist(), "mask": MASK.tolist()} for name, kind in kinds.items()]
    done = subprocess.run(
        ["node", Path(__file__).with_name("webgpu.js"), place, models],
        input=json.dumps(jobs),
        env=os.environ | {"CHROMIUM": shutil.which("chromium") or ""},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def first_output(file, **known):
    """Run a model on the CPU provider with an empty cache."""
    session = oracles.session(file)
    feed = {}
    for each in session.get_inputs():
        if each.name.startswith("past"):
            empty = (len(IDS), each.shape[1], 0, each.shape[3])
            feed[each.name] = np.zeros(empty, np.float16 if "16" in each.type else np.float32)
        else:
            feed[each.name] = known[each.name]
    return session.run(None, feed)[0]


def in_python(folder, answer):
    """Return what the browser's values should be. All the tokens that it generated are read in one call."""
    first, *others = sorted(folder.glob("onnx/*.onnx"))
    if "tokens" not in answer:
        return first_output(first, input_ids=IDS, attention_mask=MASK, token_type_ids=0 * IDS)
    ids = np.array(answer["tokens"])[:, :-1]
    mask = np.ones_like(ids)
    known = {"input_ids": ids, "attention_mask": mask, "use_cache_branch": np.array([False])}
    if others:
        known["encoder_hidden_states"] = first_output(others[0], input_ids=IDS, attention_mask=MASK)
        known["encoder_attention_mask"] = MASK
    else:
        mask[:, :TOKENS] = MASK
        known["position_ids"] = (mask.cumsum(1) - 1).clip(0)
    return first_output(first, **known)[:, -len(answer["values"]) :].swapaxes(0, 1)


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """Each place starts once, for all its folders."""
    root = tmp_path_factory.mktemp("webgpu")
    for name, (save, _) in MODELS.items():
        save(root / name)
    kinds = {}
    for (place, name, weights), (activations, _) in CASES.items():
        folder = f"{place}-{name}-{weights}"
        types = {"weight_type": weights} | ({} if weights == "float16" else {"activation_type": activations})
        quantkit.quantize_dynamic(root / name, root / folder, target="webgpu", loader="transformers.js", **types)
        kinds.setdefault(place, {})[folder] = MODELS[name][1]
    results = {}
    for place, folders in kinds.items():
        results |= in_transformers_js(place, root, folders)
    return root, results


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_the_gpu_runs_every_layer_and_gives_what_python_gives(answers, case):
    root, results = answers
    answer = results["-".join(case)]
    assert "error" not in answer, answer["error"]
    placed = answer["placed"]
    assert "WebGpuExecutionProvider" in placed
    # The log lists a provider's operators only if it did not get them all.
    assert placed.get("CPUExecutionProvider") != []
    assert not [operator for operator in placed.get("CPUExecutionProvider", ()) if any(map(operator.count, HEAVY))]
    decibels = oracles.decibels(in_python(root / "-".join(case), answer), np.array(answer["values"]))
    print(f"\n{decibels:.1f} dB from Python's")
    assert decibels > CASES[case][1]
