"""Language and speech models, a folder at a time."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import oracles
import pytest
from decoders import Decoder, save_language_model, save_speech_model

import quantkit


@pytest.fixture
def language(tmp_path):
    save_language_model(tmp_path / "lm")


@pytest.fixture
def speech(tmp_path):
    save_speech_model(tmp_path / "asr")


def whole_text_figures(quantized):
    """KL, agreement and both perplexities, with each text run at once and no cache."""
    logs, targets = [], []
    texts = [
        np.array([[int(word[1:]) for word in line.split()]]) for line in Path("texts.txt").read_text().splitlines()
    ]
    for path in ("lm/model.onnx", quantized):
        session = oracles.session(path)
        empty = {each.name: np.zeros((1, 1, 0, 32), "f") for each in session.get_inputs()[2:]}
        logits = np.vstack(
            [
                session.run(["logits"], empty | {"input_ids": ids[:, :-1], "attention_mask": np.ones_like(ids[:, 1:])})[
                    0
                ][0]
                for ids in texts
            ]
        )
        logs.append(logits - np.log(np.exp(logits).sum(1, keepdims=True)))
    targets = np.concatenate([ids[0, 1:] for ids in texts])
    kl, same = (np.exp(logs[0]) * (logs[0] - logs[1])).sum(1).mean(), np.mean(logs[0].argmax(1) == logs[1].argmax(1))
    return kl, 100 * same, *(np.exp(-each[np.arange(len(targets)), targets].mean()) for each in logs)


def test_figures_through_the_cache_are_those_of_whole_texts(cli, language):
    save_language_model(Path("other"), seed=1)
    outcome = cli("compare lm other --data texts.txt --max-kl 0.1 --json", code=3)
    found = outcome.json["check"]["agreement"]
    figures = found["kl"], found["percent"], found["perplexity"]["float"], found["perplexity"]["quantized"]
    assert figures == pytest.approx(whole_text_figures("other/model.onnx"), rel=1e-3)
    assert any("far from float's" in sign for sign in outcome.json["ruined"])


@pytest.mark.parametrize("line", ["quantize-dynamic", "quantize-static --data texts.txt"])
def test_a_folder_is_quantized_whole_and_beats_plain_rounding(cli, language, line):
    Path("lm/model.safetensors").touch()
    shutil.copy("lm/model.onnx", "lm/model_fp16.onnx")
    report = cli(f"{line} lm -o out --json").json
    assert (
        report["check"]["kind"] == ("real" if "data" in line else "sampled") and report["check"]["task"] == "generate"
    )
    assert {each.name for each in Path("out").iterdir()} == {
        "model.onnx",
        "config.json",
        "tokenizer.json",
        "README.md",
        "quantkit-files.txt",
    }
    # Of a block's seven products, Q, K and V become one. Joining gate and up would not pay.
    assert report["integer_kernels"] == {"integer": 11, "weighted": 11}
    cli("quantize-dynamic lm -o plain --skip smooth --skip rounding --skip token-scales --force")
    assert whole_text_figures("out/model.onnx")[0] < 0.5 * whole_text_figures("plain/model.onnx")[0]
    assert [each.shape for each in oracles.matrices(onnx.load("out/model.onnx"))].count((64, 32)) == 1


def test_four_bits_are_compensated_and_keep_some_layers_at_eight(cli, language):
    line = "quantize-dynamic lm --weight-only --weight-type int4 --data texts.txt --force"
    modes = Counter(node["mode"] for node in cli(f"{line} -o out --json").json["nodes"])
    cli(f"{line} -o plain --skip smooth --skip rounding")
    assert modes["blocks"] >= 10 and modes["dynamic"] >= 2
    assert whole_text_figures("out/model.onnx")[0] < 0.8 * whole_text_figures("plain/model.onnx")[0]


def test_a_lone_decoder_is_run_and_judged_and_gives_the_same_bytes_twice():
    first, second = (quantkit.quantize_dynamic(Decoder().model()) for _ in range(2))
    assert first.report["check"]["agreement"]["kl"] < 0.01 and first.model == second.model
    assert quantkit.inspect(first.model).report["macs"] > 0


def test_a_decoder_gets_calibrated_grids_where_the_target_needs_them(cli, language):
    report = cli("quantize-static lm -o out --data texts.txt --target tensorrt --json").json
    assert {node["mode"] for node in report["nodes"]} - {"float"} == {"integer", "stored"} and report["check"][
        "agreement"
    ]["kl"] < 0.1


@pytest.mark.parametrize(
    "line", ["quantize-dynamic", "quantize-static --data clips", "quantize-static --data clips --quant-format qdq"]
)
def test_an_encoder_decoder_merged_and_split(cli, speech, line):
    report = cli(f"{line} asr -o out --json").json
    assert report["integer_kernels"]["integer"] == report["integer_kernels"]["weighted"] and not any(
        "no range" in (node["reason"] or "") for node in report["nodes"]
    )
    assert len(list(Path("out").glob("*.onnx"))) == 4
    for absent in ((), ("asr", "out")):
        for folder in absent:
            Path(folder, "decoder_model_merged.onnx").unlink()
        found = cli("compare asr out --data clips --max-kl 0.05 --html page.html --json").json["check"]["agreement"]
        assert found["kl"] > 0 and found["word_error_percent"] is not None


def test_bench_and_inspect_take_folders(cli, language, speech):
    for name in ("lm", "asr"):
        rows = cli(f"bench {name} {name} --runs 2 --json").json["results"]
        assert [row["phase"] for row in rows] == ["prompt", "prompt", "decoding", "decoding"]
    assert "Tokens/s" in cli("bench lm --runs 2").out and len(cli("inspect asr --json").json["parts"]) == 4


def test_weights_in_an_onnx_subfolder_stay_there(cli, language):
    Path("lm/onnx").mkdir()
    Path("lm/model.onnx").rename("lm/onnx/model.onnx")
    cli("quantize-dynamic lm -o out --data texts.txt")
    assert Path("out/onnx/model.onnx").is_file() and Path("out/config.json").is_file()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("asr/encoder_model.onnx").unlink(), "lacks encoder_model.onnx"),
        (lambda: Path("asr/decoder_model.onnx").unlink(), "lacks decoder_model.onnx"),
        (lambda: shutil.copy("asr/encoder_model.onnx", "asr/vocoder.onnx"), "does not know how"),
        (lambda: Path("asr/config.json").write_text('{"vocab_size": 9000}'), "config.json says 9,000"),
        (lambda: Path("asr/config.json").write_text("{}"), "decoder_start_token_id"),
        (
            lambda: Path("asr/preprocessor_config.json").write_text('{"feature_extractor_type": "Whisper"}'),
            "gives features of",
        ),
    ],
)
def test_a_broken_folder_gets_one_line_and_leaves_the_earlier_output(cli, speech, damage, message):
    Path("out").mkdir()
    Path("out/quantkit-files.txt").write_text("earlier\n")
    Path("out/earlier").touch()
    damage()
    error = cli("quantize-static asr -o out --data clips", code=1).err
    assert message in error and error.count("\n") == 1 and Path("out/earlier").exists()


def test_only_a_folder_that_quantkit_wrote_is_replaced(cli, language):
    line = "quantize-dynamic lm --data texts.txt --limit 4 -o"
    cli(f"{line} out")
    cli(f"{line} out")
    Path("out/notes.txt").touch()
    assert "notes.txt" in cli(f"{line} out", code=2).err and "own folder" in cli(f"{line} lm", code=2).err
    assert {each.name for each in Path().iterdir()} == {"lm", "out", "texts.txt"}


@pytest.mark.parametrize(
    "line",
    [
        "quantize-dynamic lm --data texts.txt",
        "quantize-dynamic lm --weight-only --weight-type int4",
        "quantize-static asr --data clips",
        "quantize-dynamic asr",
    ],
)
def test_a_search_on_a_folder_meets_a_gate_that_the_default_misses_and_replays(cli, language, speech, line):
    kl = cli(f"{line} -o out --max-kl 9 --force --json").json["check"]["agreement"]["kl"]
    line = f"{line} --max-kl {0.6 * kl}"
    report = cli(f"{line} -o found --search --save-plan plan.json --json").json
    assert not report["search"][0]["meets_gates"] and report["gates"][0]["passed"]
    assert {"dynamic", "blocks"} & {node["mode"] for node in report["nodes"]}
    cli(f"{line} -o again --plan plan.json")
    for part in Path("found").glob("*.onnx"):
        assert part.read_bytes() == Path("again", part.name).read_bytes()


def test_a_budget_on_a_folder_names_the_layers_that_it_freed(cli, language):
    line = "quantize-static lm --data texts.txt -o out --json --max-kl"
    kl = cli(line, 9).json["check"]["agreement"]["kl"]
    report = cli(line, 0.7 * kl, "--max-float", 80).json
    assert (
        {node["name"] for node in report["nodes"] if node["mode"] == "float"}
        == set(report["budget"]["exclude"])
        != set()
    )
