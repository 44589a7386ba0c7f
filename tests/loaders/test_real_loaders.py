"""Real models in the libraries that load them. `make test-loaders` runs these, and prints the speeds.

Exports and quantized folders are kept in $LOADER_CACHE, if that is set.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracles
import pytest

import quantkit

pytestmark = [pytest.mark.loaders, pytest.mark.timeout(1200)]

EXPORTS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "whisper": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}
TEXT = "The capital of France is"
SPEECH = os.environ.get("SPEECH_CLIP")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cache = Path(os.environ.get("LOADER_CACHE") or tmp_path_factory.mktemp("loaders"))

    def made(name, loader="float"):
        source, result = cache / name, cache / f"{name}-{loader}"
        if not source.exists():
            model, task = EXPORTS[name]
            line = ["export", "onnx", "-m", model, "--task", task, "--library-name", "transformers", source]
            subprocess.run([sys.executable, "-m", "optimum.commands.optimum_cli", *line], check=True)
        if loader == "float":
            return source
        if not result.exists():
            quantkit.quantize_dynamic(source, result, loader=loader)
        return result

    return made


def clip():
    """Speech, if $SPEECH_CLIP names some, or else a rising tone."""
    if not SPEECH:
        return np.sin(np.arange(32000) ** 1.3 / 300).astype("f")
    import soundfile
    import soxr

    sound, rate = soundfile.read(SPEECH, dtype="float32")
    return soxr.resample(sound, rate, 16000)


def in_optimum(name, path):
    """What Python makes of the same files."""
    from optimum import onnxruntime as optimum
    from transformers import AutoProcessor, AutoTokenizer

    if name == "whisper":
        processor = AutoProcessor.from_pretrained(path)
        features = processor(clip(), sampling_rate=16000, return_tensors="pt")
        model = optimum.ORTModelForSpeechSeq2Seq.from_pretrained(path, use_merged=True)
        return processor.decode(model.generate(**features, max_new_tokens=12, language="en")[0], True)
    tokenizer = AutoTokenizer.from_pretrained(path)
    tokens = tokenizer(TEXT, return_tensors="pt")
    if name == "minilm":
        return optimum.ORTModelForFeatureExtraction.from_pretrained(path)(**tokens)[0].numpy().ravel()
    model = optimum.ORTModelForCausalLM.from_pretrained(path)
    return tokenizer.decode(model.generate(**tokens, max_new_tokens=12, do_sample=False)[0])


def next_logits(path):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(path)(TEXT, return_tensors="pt")
    return ORTModelForCausalLM.from_pretrained(path)(**tokens).logits[0, -1].numpy()


def divergence(*logits):
    expected, actual = (each - np.logaddexp.reduce(each) for each in logits)
    return float(np.exp(expected) @ (expected - actual))


def in_javascript(place, name, path):
    task = EXPORTS[name][1].removesuffix("-with-past")
    done = subprocess.run(
        ["node", Path(__file__).with_name("run.js"), place, task, path],
        input=json.dumps(clip().tolist() if name == "whisper" else TEXT),
        env=os.environ | {"CHROMIUM": shutil.which("chromium") or ""},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def as_optimum_lays_it_out(source, copy):
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("onnx"))
    for file in source.glob("onnx/*.onnx"):
        shutil.copyfile(file, copy / file.name.replace("_quantized", ""))
    return copy


def as_transformers_js_lays_it_out(source, copy):
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.onnx"))
    (copy / "onnx").mkdir()
    for file in source.glob("*.onnx"):
        (copy / "onnx" / file.name).symlink_to(file)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"transformers.js_config": {"dtype": "fp32"}}))
    return copy


@pytest.mark.parametrize("name", EXPORTS)
def test_transformers_js_gives_what_optimum_gives(folder, name, tmp_path):
    path = folder(name, "transformers.js")
    expected = in_optimum(name, as_optimum_lays_it_out(path, tmp_path / "flat"))
    answers = [in_javascript(place, name, path) for place in ("node", "browser")]
    in_float = in_javascript("browser", name, as_transformers_js_lays_it_out(folder(name), tmp_path / "float"))
    print(f"\n{name}: {in_float['ms'] / answers[1]['ms']:.2f} times float's speed in the browser")
    for answer in answers:
        if name == "minilm":
            print(f"{(closeness := oracles.decibels(expected, np.array(answer['output']))):.1f} dB from Python's")
            assert closeness > 25
        else:
            print(f"{answer['output']!r}, and in Python {expected!r}")
            assert answer["output"].split()[:6] == expected.split()[:6] != [] or name == "smollm2"
    if name == "smollm2":
        # Greedy texts part at any near tie, so the probabilities are compared. Quantizing itself costs about 0.012.
        own = next_logits(tmp_path / "flat")
        divergences = [divergence(own, np.array(answer["logits"])) for answer in answers]
        print(f"KL from Python's: {divergences}")
        assert max(divergences) < 0.03 and all("Paris" in answer["output"] for answer in answers)


def test_sentence_transformers_loads_its_own_folder(tmp_path):
    from sentence_transformers import SentenceTransformer

    original = SentenceTransformer(EXPORTS["minilm"][0], backend="onnx", model_kwargs={"export": True})
    original.save(str(tmp_path / "float"))
    quantkit.quantize_dynamic(tmp_path / "float", tmp_path / "int8")
    vectors = [each.encode(TEXT) for each in (original, SentenceTransformer(str(tmp_path / "int8"), backend="onnx"))]
    assert 0.995 < vectors[0] @ vectors[1] < 0.999999


def test_genai_generates_what_optimum_generates_from_the_same_folder(folder):
    import onnxruntime_genai as genai

    model = genai.Model(str(folder("smollm2", "genai")))
    tokenizer, settings = genai.Tokenizer(model), genai.GeneratorParams(model)
    settings.set_search_options(max_length=17)
    generator = genai.Generator(model, settings)
    generator.append_tokens(tokenizer.encode(TEXT))
    while not generator.is_done():
        generator.generate_next_token()
    text, expected = tokenizer.decode(generator.get_sequence(0)), in_optimum("smollm2", folder("smollm2", "genai"))
    print(f"\n{text!r}, and in Python {expected!r}")
    assert text == expected and "Paris" in text
