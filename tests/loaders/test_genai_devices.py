"""Small decoders in the real ONNX Runtime GenAI, on the CPU and on the WebGPU provider."""

import numpy as np
import oracles
import pytest
from llama import Llama, logits_of

import quantkit

pytestmark = pytest.mark.loaders

# A prompt, a second one behind the cache, and two steps. WebGPU has other shaders from 32 tokens on.
CALLS = [70, 33, 1, 1]


@pytest.fixture(scope="module")
def genai():
    import onnxruntime_ep_webgpu as plugin
    import onnxruntime_genai

    onnxruntime_genai.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    return onnxruntime_genai


def last_logits_in_genai(genai, model):
    """Return the logits behind each call, for the tokens that `logits_of` draws."""
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=sum(CALLS) + 1)
    generator = genai.Generator(model, settings)
    ids = np.random.default_rng(0).integers(64, size=sum(CALLS))
    logits = []
    for piece in np.split(ids, np.cumsum(CALLS)[:-1]):
        generator.append_tokens(piece.astype(np.int32))
        logits.append(np.array(generator.get_logits())[0, -1])
    return np.array(logits)


def last_logits_in_python(file):
    return logits_of(oracles.session(file), [0], CALLS)[np.cumsum(CALLS) - 1]


def closeness(genai, model, folder):
    """Return the SQNR of GenAI's logits against those of the same file on the CPU provider, with a growing cache."""
    decibels = oracles.decibels(last_logits_in_python(folder / "model.onnx"), last_logits_in_genai(genai, model))
    print(f"\n{decibels:.1f} dB from Python's")
    return decibels


def written(spelling, tmp_path, **options):
    source = spelling.save(tmp_path / "float")
    quantkit.quantize_dynamic(source, tmp_path / "out", loader="genai", **options)
    return tmp_path / "out"


@pytest.mark.parametrize("spelling", [Llama(), Llama(window=6, cap=2.0, kv_heads=1)], ids=["plain", "window"])
def test_on_the_cpu(genai, tmp_path, spelling):
    folder = written(spelling, tmp_path)
    model = genai.Model(str(folder))
    assert closeness(genai, model, folder) > 60
    in_float = last_logits_in_python(tmp_path / "float/model.onnx")
    assert oracles.decibels(in_float, last_logits_in_genai(genai, model)) > 25


@pytest.mark.parametrize(
    ("options", "least"),
    [({"activation_type": "float32"}, 80), ({"weight_type": "int4"}, 40), ({"weight_type": "float16"}, 40)],
    ids=["float32", "int4", "float16"],
)
def test_on_webgpu(genai, tmp_path, options, least):
    folder = written(Llama(window=6, cap=2.0), tmp_path, target="webgpu", **options)
    model = genai.Model(str(folder))
    assert model.device_type == "WebGPU"
    assert closeness(genai, model, folder) > least


@pytest.mark.parametrize("activations", ["float16", "float32"])
def test_the_config_for_cuda_asks_for_cuda_and_is_right_in_all_else(genai, tmp_path, activations):
    folder = written(Llama(), tmp_path, target="cuda", activation_type=activations)
    if not genai.is_cuda_available():
        with pytest.raises(RuntimeError, match=r"(?i)cuda"):
            genai.Model(str(folder))
    config = genai.Config(str(folder))
    config.clear_providers()
    assert closeness(genai, genai.Model(config), folder) > 40
