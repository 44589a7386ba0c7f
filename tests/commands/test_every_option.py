"""Each option, on each kind of model, does what `OUTCOMES` states: it acts, is warned of as idle, or is refused."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nets
import numpy as np
import onnx
import pytest
from conftest import save_photos
from decoders import save_configs, save_language_model, save_speech_model, save_texts

import quantkit
from quantkit.options.catalog import DynamicOptions, StaticOptions
from quantkit.options.declaration import declared, flag_of
from quantkit.runtime import session

KINDS = {
    "cnn": ("cnn.onnx", {"data": "photos", "preset": "inception"}),
    "encoder file": ("encoder/model.onnx", {"data": "texts.csv"}),
    "encoder folder": ("encoder", {"data": "texts.csv"}),
    "decoder": ("lm", {"data": "texts.csv"}),
    "encoder-decoder": ("asr", {"data": "clips"}),
}
NO_DATA = {"data": None, "preset": None}
GATED = {"min_sqnr": 3}
LETTERBOX = {"resize": "letterbox"}
# A library with no operators, which leaves a file behind when a session loads it.
LIBRARY = """
#include <stdio.h>
void *RegisterCustomOps(void *options, const void *api) { fclose(fopen("out.loaded", "w")); return NULL; }
"""


def arguments_of(kind):
    model, data = KINDS[kind]
    return {"model": model, "size": 16 if kind == "cnn" else None} | data


def own_data(kind):
    return KINDS[kind][1]["data"]


def own_reader(kind):
    return {"cnn": "hooks.py:pictures", "encoder-decoder": "hooks.py:sounds"}.get(kind, "hooks.py:texts")


def some_layers(kind):
    return ["head" if kind == "cnn" else "matmul*[13579]"]


def task_to_decode_for(kind):
    return {} if "decoder" in kind else {"task": "embed"}


def own_plan(kind):
    quantkit.quantize_static(**arguments_of(kind), save_plan=f"{kind}.json", exclude=some_layers(kind))
    return f"{kind}.json"


def own_calibration(kind):
    quantkit.calibrate(**arguments_of(kind), output=f"{kind}.calib")
    return f"{kind}.calib"


def compiled_library(kind):
    if sys.platform == "win32" or not shutil.which("cc"):
        pytest.skip("this operator library needs a C compiler for POSIX")
    if not Path("ops.so").exists():
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "ops.so"], input=LIBRARY, text=True, check=True)
    return ["ops.so"]


# For each option: its value, and the other options beside which it is tried. A function makes either for a kind.
TRIALS = {
    "preset": ("imagenet", {}),
    "size": (12, {}),
    "resize": ("stretch", {}),
    "pad_side": ("bottom-right", LETTERBOX),
    "pad_value": (3, LETTERBOX),
    "interpolation": ("nearest", {}),
    "scale": (0.002, {}),
    "mean": (0.1, {}),
    "std": (2, {}),
    "layout": ("nhwc", {}),
    "color": ("bgr", {}),
    "random": (3, NO_DATA),
    "reader": (own_reader, NO_DATA | {"random": 3}),
    "limit": (3, {}),
    "seed": (5, {}),
    "input_shape": ({"input_ids": (1, 7)}, {}),
    "tokenizer": ("other/tokenizer.json", {}),
    "text_column": (["other"], {}),
    "label_column": ("absent", {}),
    "task": ("embed", {}),
    "postprocess": ("hooks.py:decode", task_to_decode_for),
    "labels": ("labels.csv", {}),
    "class_names": ("labels.csv", {}),
    "loader": ("transformers.js", {}),
    "vocabulary": ("labels.csv", {}),
    "metric": ("hooks.py:metric", {}),
    "max_drop": (1, {"metric": "hooks.py:metric"}),
    "max_kl": (9, {}),
    "min_sqnr": (3, {}),
    "min_agreement": (3, {}),
    "target": ("arm", {}),
    "activation_type": ("int8", {}),
    "weight_type": ("uint8", {}),
    "per_channel": (False, {}),
    "reduce_range": (True, {}),
    "op_types": (["Gemm", "Gather"], {}),
    "include": (some_layers, {}),
    "exclude": (["*"], {}),
    "dry_run": (True, {}),
    "force": (True, {"exclude": ["*"]}),
    "custom_ops": (compiled_library, {}),
    # The plain runtime computes on no other provider, so this one is tried in place of a missing one.
    "provider": ("cpu", {"provider": "absent"}),
    "provider_option": ({"use_arena": "0"}, {}),
    "threads": (3, {}),
    "effort": ("high", {}),
    "html": ("out.html", {}),
    "search": (True, GATED),
    "save_plan": ("out.json", {}),
    "plan": (own_plan, {}),
    "eval_reader": (own_reader, {}),
    "eval_data": (own_data, {}),
    "method": ("minmax", {}),
    "percentile": (90, {}),
    "calibration": (own_calibration, NO_DATA | {"random": 3}),
    "quant_format": ("qoperator", {}),
    "max_float": (50, GATED),
    "weight_only": (True, {}),
    "block_size": (16, {"weight_only": True}),
}
# What each option does with its value above, on each of `KINDS` in order.
ALWAYS_ACTS = "acts acts acts acts acts"
FOR_PICTURES = "acts idle idle idle idle"
ALWAYS_IDLE = "idle idle idle idle idle"
OUTCOMES = {
    **dict.fromkeys(["--preset", "--size", "--resize", "--pad-side", "--pad-value", "--interpolation"], FOR_PICTURES),
    **dict.fromkeys(["--scale", "--mean", "--std", "--color"], FOR_PICTURES),
    # The model shows its own layout.
    "--layout": "refused idle idle idle idle",
    # Nothing is drawn from so few samples, and there are no labels to name or to read.
    **dict.fromkeys(["--seed", "--class-names", "--vocabulary"], ALWAYS_IDLE),
    # Only the models of texts have `input_ids` and a tokenizer.
    **dict.fromkeys(["--input-shape", "--tokenizer"], "refused acts acts acts refused"),
    "--text-column": "idle acts acts acts idle",
    "--label-column": "idle refused refused refused idle",
    "--labels": "acts refused refused refused refused",
    # The test's encoder has no task, and so no answers to compare.
    **dict.fromkeys(["--max-kl", "--min-agreement"], "acts refused refused acts acts"),
    # A model that generates text has that task and no other.
    **dict.fromkeys(["--task", "--postprocess"], "acts acts acts refused refused"),
    # Transformers.js loads only folders, and only those whose config names the model's type.
    "--loader": "refused refused acts acts refused",
    **dict.fromkeys(["--skip bias-correction", "--skip equalize"], FOR_PICTURES),
    **dict.fromkeys(["--skip token-scales", "--skip fuse"], "idle acts acts acts acts"),
}
# Random inputs cannot guide the rounding, but a generative model samples that many texts instead.
OUTCOMES_OF_DYNAMIC = {"--random": dict.fromkeys(["cnn", "encoder file", "encoder folder"], "idle")}
SKIPPED = ["pair-limit", "bias-correction", "equalize", "smooth", "range-search", "rounding", "token-scales", "fuse"]
# What quantize-dynamic does in its own way.
OF_DYNAMIC = ["weight_only", "block_size", "effort", "html", "random", "limit"]
HOOKS = """
import numpy as np

def pictures():
    return [{"x": x} for x in np.random.default_rng(0).standard_normal((3, 1, 3, 16, 16), "f")]

def texts():
    rows = np.random.default_rng(0).integers(0, 64, (3, 1, 8))
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in rows]

def sounds():
    return [{"input_features": x} for x in np.random.default_rng(0).standard_normal((3, 1, 16, 100), "f")]

def decode(outputs):
    return next(iter(outputs.values())).ravel()[:4]

def metric(results):
    return len(list(results))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    onnx.save(nets.classifier(("batch", 3, "height", "width")), folder / "cnn.onnx")
    save_photos(folder / "photos", 5)
    save_configs(folder / "encoder", model_type="bert")
    onnx.save(nets.encoder(outlier=30, heads=2), folder / "encoder/model.onnx")
    save_language_model(folder / "lm", blocks=1)
    save_configs(folder / "lm", model_type="llama")
    save_speech_model(folder / "asr")
    for spare in ("asr/decoder_model_merged.onnx", *(f"clips/{index}.wav" for index in range(5, 10))):
        (folder / spare).unlink()
    save_texts(folder / "texts.txt", 10, 12)
    lines = (folder / "texts.txt").read_text().splitlines()
    (folder / "texts.csv").write_text(
        "text,other\n" + "".join(f"{a},{b}\n" for a, b in zip(lines[:5], lines[5:], strict=True))
    )
    save_configs(folder / "other")
    other = json.loads((folder / "other/tokenizer.json").read_text())
    other["model"]["vocab"] = {f"w{index // 2}" + "-x" * (index % 2): index for index in range(64)}
    (folder / "other/tokenizer.json").write_text(json.dumps(other))
    (folder / "labels.csv").write_text("".join(f"{index}.png,{index}\n" for index in range(5)))
    (folder / "hooks.py").write_text(HOOKS)
    return folder


@pytest.fixture
def run(home, monkeypatch):
    monkeypatch.chdir(home)
    runtimes = set()
    real = session._options
    monkeypatch.setattr(session, "_options", lambda runtime, *rest: runtimes.add(repr(runtime)) or real(runtime, *rest))

    def run(command, kind, options):
        """What the run did, and what it said."""
        runtimes.clear()
        shutil.rmtree("out", ignore_errors=True)
        for path in Path().glob("out*"):
            path.unlink()
        try:
            report = command(output="out", **arguments_of(kind) | options).report
        except quantkit.GateError as error:
            report = error.report
        except quantkit.QuantkitError as error:
            return "refused", str(error)
        said = " ".join(report.pop("warnings") + report.pop("notes"))
        for sized in (report, *report.get("parts", ())):
            sized.pop("bytes", None)  # it counts the record of the options
        said += " Ran " + " ".join(report.pop("steps", ()))
        files = sorted(map(str, Path().glob("out*")))
        written = [path for path in (Path("out"), *sorted(Path("out").glob("*.onnx"))) if path.is_file()]
        # A model's metadata records the options, so it differs even where they did nothing.
        graphs = [onnx.load_from_string(path.read_bytes()).graph.SerializeToString() for path in written]
        return (report, files, graphs, sorted(runtimes)), said

    return run


BASELINES = {}


def outcome_of(run, command, kind, key, value, beside, flag):
    """Return what adding one option does to a run: "acts", "idle" or "refused"."""
    value, beside = (each(kind) if callable(each) else each for each in (value, beside))
    known = (command.__name__, kind, repr(beside))
    if known not in BASELINES:
        BASELINES[known] = run(command, kind, beside)
    before, said_before = BASELINES[known]
    after, said = run(command, kind, beside | {"random": None} | {key: value})
    if after == "refused":
        assert said != said_before, "the run is refused for another reason than this option"
        return "refused"
    if re.search(rf"{flag}\b[^.:]* ha(s|ve) no effect", said):
        assert after == before or "random" in (key, *beside), "the option is called idle, and yet it acts"
        return "idle"
    runs_other_steps = said.rpartition(" Ran ")[2] != said_before.rpartition(" Ran ")[2]
    assert after != before or runs_other_steps, "the option is accepted and then ignored"
    return "acts"


def assert_acts(run, command, kind, key, value, beside, flag=None):
    flag = flag or flag_of(key)
    expected = dict(zip(KINDS, OUTCOMES.get(flag, ALWAYS_ACTS).split(), strict=True))
    if command is quantkit.quantize_dynamic:
        expected |= OUTCOMES_OF_DYNAMIC.get(flag, {})
    assert outcome_of(run, command, kind, key, value, beside, flag) == expected[kind]


def test_no_option_is_left_untried():
    assert {*TRIALS, "skip", "data"} == {*declared(StaticOptions), *declared(DynamicOptions)}


@pytest.mark.parametrize("key", [key for key in TRIALS if key in declared(StaticOptions)])
@pytest.mark.parametrize("kind", KINDS)
def test_quantize_static(run, kind, key):
    assert_acts(run, quantkit.quantize_static, kind, key, *TRIALS[key])


@pytest.mark.parametrize("key", OF_DYNAMIC)
@pytest.mark.parametrize("kind", KINDS)
def test_quantize_dynamic(run, kind, key):
    assert_acts(run, quantkit.quantize_dynamic, kind, key, *TRIALS[key])


@pytest.mark.parametrize("step", SKIPPED)
@pytest.mark.parametrize("kind", KINDS)
def test_skipping_a_step(run, kind, step):
    assert_acts(run, quantkit.quantize_static, kind, "skip", [step], {}, f"--skip {step}")


@pytest.mark.parametrize("kind", ["encoder file", "decoder"])
def test_data_guides_the_rounding_of_quantize_dynamic(run, kind):
    without, given = (run(quantkit.quantize_dynamic, kind, options)[0] for options in (NO_DATA, {}))
    assert without[2] != given[2]


@pytest.mark.parametrize(
    ("options", "form"),
    [({}, "dynamic"), ({"method": "minmax"}, "qdq"), ({"quant_format": "qdq"}, "qdq"), ({"target": "tensorrt"}, "qdq")],
)
def test_a_file_and_its_folder_get_the_same_model_and_the_report_names_its_form(run, options, form):
    file, folder = (run(quantkit.quantize_static, kind, options)[0] for kind in ("encoder file", "encoder folder"))
    operators = {node.op_type for node in onnx.GraphProto.FromString(file[2][0]).node}
    assert file[2] == folder[2] and file[0]["format"] == folder[0]["format"] == form
    assert ("DequantizeLinear" in operators) == (form == "qdq") == (file[0]["method"] is not None)


@pytest.mark.parametrize("kind", ["encoder folder", "decoder", "encoder-decoder"])
def test_the_other_commands_take_folders(run, kind):
    model, data = KINDS[kind]
    calibration = quantkit.calibrate(model, **data).content
    report = quantkit.quantize_static(model, f"{model}-int8", calibration=calibration, eval_data=data["data"]).report
    assert report["format"] == "qdq" and report["check"]["sqnr_db"] > 15
    assert len(quantkit.compare(model, f"{model}-int8", **data, layers=True).report["layers"]) >= 4
    rows = quantkit.bench(f"{model}-int8", runs=2, profile=True, batch_size=2).report["results"]
    assert all(sum(row["profile_ms"].values()) > 0 and row["batch_size"] == 2 for row in rows)
    quantkit.preprocess(model, f"{model}-tidy")
    assert quantkit.compare(model, f"{model}-tidy", **data).report["check"]["sqnr_db"] > 80
    assert quantkit.inspect(model, threads=1).report["kind"] == "folder"


def test_an_encoder_alone_is_a_model_and_so_is_a_decoder_with_its_own_feeds(home, tmp_path):
    shutil.copy(home / "asr/encoder_model.onnx", tmp_path)
    assert quantkit.quantize_dynamic(tmp_path).report["integer_kernels"]["integer"] == 2
    feed = {"input_ids": np.int64([[3, 4]]), "attention_mask": np.ones((1, 2), int)}
    feed |= {f"past_key_values.0.{part}": np.zeros((1, 1, 0, 32), "f") for part in ("key", "value")}
    for model in (home / "lm", home / "lm/model.onnx"):
        assert quantkit.quantize_static(model, data=iter([feed, feed])).report["check"]["task"] != "generate"
