"""A gate reads all of its data, and any other check says how much it read."""

import shutil
from pathlib import Path

import nets
import numpy as np
import onnx
import onnx_ir
import onnxruntime as ort
import pytest
import streams
from conftest import save_tokenizer
from decoders import Decoder, save_configs, save_speech_model, save_texts

import quantkit
from quantkit.workloads import recorded, single_pass


def save_decoder(folder, positions, late_damage=0.0, masks_its_cache=True):
    """The damage is done to the logits from the 600th token on."""
    save_configs(Path(folder), max_position_embeddings=positions)
    model = Decoder(blocks=1).model()
    nodes = {node.op_type: node for node in reversed(model.graph.node)}
    net = nets.Net(prefix="extra")
    if not masks_its_cache:
        is_first = net.Equal(net.Shape("attention_mask", start=1), net.Shape("input_ids", start=1))
        is_hidden = nodes["Greater"].output[0]
        nodes["Greater"].output[0] = "is_later"
        net.And("is_later", is_first, out=is_hidden)
    next(node for node in model.graph.node if node.output[0] == "logits").output[0] = "plain"
    is_late = net.Cast(net.Greater(nodes["Unsqueeze"].output[0], 600.0), to=nets.FLOAT)
    net.Add("plain", net.Mul(is_late, late_damage * np.linspace(-1, 1, 64)), out="logits")
    model.graph.node.extend(net.nodes)
    model.graph.initializer.extend(net.constants)
    sorted_model = onnx_ir.from_proto(model)
    sorted_model.graph.sort()
    onnx_ir.save(sorted_model, f"{folder}/model.onnx")


def perplexity(path, windows):
    """Feed each window at once, with no cache."""
    session = ort.InferenceSession(path)
    losses = []
    for ids in windows:
        feed = {each.name: np.zeros((1, 1, 0, each.shape[-1]), "f") for each in session.get_inputs()[2:]}
        feed |= {"input_ids": ids[None], "attention_mask": np.ones_like(ids)[None]}
        logits = session.run(["logits"], feed)[0][0, :-1].astype(np.float64)
        losses += list(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]])
    return np.exp(np.mean(losses))


def test_a_gate_reads_each_text_to_its_end(cli):
    save_decoder("lm", 1024)
    save_decoder("damaged", 1024, late_damage=3)
    save_texts(Path("long.txt"), count=2, words=700)
    report = cli("compare lm damaged --data long.txt --max-kl 0.01 --layers --json", code=3).json
    assert (report["check"]["samples"], report["check"]["agreement"]["count"]) == (2, 2 * 699)
    assert report["check"]["coverage"] is None
    assert "2 samples, with 2 texts cut at 256 tokens" in cli("compare lm damaged --data long.txt").out


@pytest.mark.parametrize(("positions", "masks_its_cache"), [(1024, True), (300, True), (1024, False)])
def test_a_text_in_pieces_has_the_perplexity_of_the_whole(cli, positions, masks_its_cache):
    save_decoder("lm", positions, masks_its_cache=masks_its_cache)
    ids = np.random.default_rng(0).integers(64, size=(2, 513))
    np.savez("batch.npz", input_ids=ids)
    found = cli("compare lm lm --data batch.npz --max-kl 0.01 --json").json["check"]["agreement"]
    windows = [row[start : start + positions] for row in ids for start in range(0, 512, positions - 1)]
    assert found["count"] == 2 * 512
    assert found["perplexity"]["float"] == pytest.approx(perplexity("lm/model.onnx", windows), rel=1e-4)


def test_a_gate_follows_an_answer_to_its_end(cli):
    save_speech_model(Path("speech"))
    save_configs(Path("speech"), decoder_start_token_id=1, max_position_embeddings=120, eos_token_id=[])
    line = "compare speech speech --data clips --limit 1 --json"
    assert cli(line).json["check"]["coverage"]["longest_text"] == 96
    check = cli(line, "--max-kl", 1).json["check"]
    assert (check["agreement"]["count"], check["coverage"]) == (119, None)


def save_text_classifier(length):
    net = nets.Net()
    words = net.Gather(net.weights(6, 32), net.input("input_ids", [1, length], nets.INT64))
    onnx.save(net.model(net.Softmax(net.linear(net.ReduceMean(words, axes=[1], keepdims=0), 32, 2))), "m.onnx")
    save_tokenizer(Path("tokenizer.json"))


def test_texts_that_outgrow_an_encoder_are_counted(cli):
    save_text_classifier(4)
    Path("texts.txt").write_text("a cat\na cat sat a cat sat\n")
    assert "with 1 text cut at 4 tokens" in cli("compare m.onnx m.onnx --data texts.txt --min-sqnr 20").out


@pytest.mark.parametrize(("flags", "held_out"), [("", 8), ("--labels t.tsv", 12), ("--metric m.py:score", 12)])
def test_scores_are_of_samples_that_were_not_fitted_on(cli, flags, held_out):
    save_text_classifier(8)
    Path("t.tsv").write_text("text\tlabel\n" + "a cat\t0\ncat sat\t1\n" * 30)
    Path("m.py").write_text("def score(results):\n    return len(list(results))\n")
    report = cli(f"quantize-static m.onnx -o q.onnx --data t.tsv {flags} --json").json
    assert (report["check"]["fitted_on"], report["check"]["samples"]) == (False, held_out)
    assert report["samples"] == 60 - held_out and report["accuracy"]


def test_a_gate_reads_every_recorded_call(cli, monkeypatch):
    monkeypatch.setattr(single_pass, "_MOST_RECORDED", 10)
    onnx.save(streams.part(0), "m.onnx")
    with quantkit.record("run"):
        session = ort.InferenceSession("m.onnx")
        for row in np.random.default_rng(0).standard_normal((50, 1, 16), "f"):
            session.run(None, {"x": row})
    assert "10 samples, from 10 of 50 calls" in cli("compare m.onnx m.onnx --data run").out
    assert cli("compare m.onnx m.onnx --data run --min-sqnr 20 --json").json["check"]["samples"] == 50
    report = cli("quantize-static m.onnx -o q.onnx --data run --eval-data run --min-sqnr 20 --json").json
    assert (report["samples"], report["check"]["samples"]) == (10, 50)


def test_a_gate_reads_every_recorded_sequence(cli, monkeypatch):
    monkeypatch.setattr(recorded, "_MOST_CALLS", 60)
    onnx.save(streams.streaming(), "m.onnx")
    with quantkit.record("run"):
        streams.stream(ort.InferenceSession("m.onnx"), clips=12, frames=30)
    line = "compare m.onnx m.onnx --data run --task none --json"
    coverage = cli(line).json["check"]["coverage"]
    check = cli(line, "--min-sqnr", 20).json["check"]
    assert coverage["read"] < coverage["given"] == check["samples"] and check["coverage"] is None


@pytest.mark.parametrize(
    ("missing", "code"),
    [
        (["decoder_with_past_model"], 1),
        (["decoder_model_merged"], 1),
        (["encoder_model"], 1),
        (["decoder_model", "decoder_with_past_model"], 0),
    ],
)
def test_a_folder_that_lacks_a_model_does_not_pass(cli, missing, code):
    save_speech_model(Path("speech"))
    shutil.copytree("speech", "copy")
    for name in missing:
        Path(f"copy/{name}.onnx").unlink()
    outcome = cli("compare speech copy --data clips --limit 1 --max-kl 1", code=code)
    assert (f"copy lacks {missing[0]}.onnx" in outcome.err) == bool(code)
