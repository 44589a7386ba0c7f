"""What a written folder holds, for each library that loads it, and that it appears whole."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nets
import numpy as np
import onnx
import oracles
import platforms
import pytest
from decoders import save_configs, save_speech_model
from llama import Llama, logits_of

CARD = "---\nlicense: mit\n---\n# The float model\n"


def files(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


@pytest.fixture
def encoder(tmp_path):
    save_configs(tmp_path / "in", model_type="bert")
    onnx.save(nets.encoder(), tmp_path / "in/model.onnx", save_as_external_data=True, location="model.onnx_data")
    return tmp_path / "in"


def test_only_known_duplicates_are_left_out_and_those_are_listed(cli, encoder):
    kept = ["2_Dense/model.safetensors", "voices/af.bin", "vocoder/model.onnx", "LICENSE"]
    dropped = ["model.safetensors", "pytorch_model-00001-of-00002.bin", "openvino/openvino_model.bin"]
    for name in (*kept, *dropped, ".DS_Store"):
        (encoder / name).parent.mkdir(exist_ok=True)
        (encoder / name).write_text(name)
    notes = " ".join(cli("quantize-dynamic in -o out --json").json["notes"])
    own = ["model.onnx", "model.onnx_data", "config.json", "tokenizer.json", "README.md", "quantkit-files.txt"]
    assert files("out").keys() == {*kept, *own} and all(name in notes for name in (*dropped, "vocoder/model.onnx"))
    Path("out/.DS_Store").touch()
    cli("quantize-dynamic in -o out")


def test_the_card_keeps_the_licence_first_and_the_sources_own_words(cli, encoder):
    (encoder / "README.md").write_text(CARD)
    # Windows allows neither | nor * in a name.
    name, escaped = ("in[x]", r"in\[x\]") if sys.platform == "win32" else ("in|*x*", r"in\|\*x\*")
    encoder.rename(name)
    cli(f"quantize-dynamic {name} -o out")
    card = Path("out/README.md").read_text()
    assert card.startswith("---\nlicense: mit\n---\n") and card.endswith("# The float model\n")
    assert f"| Source | {escaped} |" in card and "| Accuracy | not measured |" in card and str(Path.cwd()) not in card


def test_a_plan_and_a_page_may_lie_in_the_folder(cli, encoder):
    for _ in range(2):
        cli("quantize-dynamic in -o out --save-plan out/plan.json --html out/docs/page.html")
    assert {"plan.json", "docs/page.html"} <= files("out").keys()
    assert "own files" in cli("quantize-dynamic in -o out --save-plan out/config.json", code=2).err


def test_the_page_of_a_missed_gate_does_not_block_the_next_run(cli, encoder):
    np.savez("tokens.npz", **nets.token_feeds()[0])
    for _ in range(2):  # into a new folder, and then into an earlier output
        cli(
            "quantize-dynamic in -o out --data tokens.npz --eval-data tokens.npz --min-sqnr 150 --html out/r.html",
            code=3,
        )
        assert "r.html" in files("out")
        cli("quantize-dynamic in -o out")
        assert "r.html" not in files("out")


@platforms.needs_symlinks
def test_a_linked_subfolder_is_copied_unless_it_leads_up_or_into_the_output(cli, encoder, tmp_path):
    Path("shared").mkdir()
    Path("shared/config.json").write_text("pooling")
    for name, target in {"1_Pooling": "shared", "up": ".", "latest": "out", "gone.txt": "absent"}.items():
        (encoder / name).symlink_to(tmp_path / target)
    cli("quantize-dynamic in -o out")
    assert "gone.txt" in cli("quantize-dynamic in -o out").err
    assert {name: content for name, content in files("out").items() if "/" in name} == {
        "1_Pooling/config.json": b"pooling"
    }


@platforms.needs_symlinks
def test_a_model_in_a_linked_subfolder_is_found(cli, encoder, tmp_path):
    Path("outer").mkdir()
    Path("outer/part").symlink_to(encoder)
    cli("quantize-dynamic outer -o out")
    assert oracles.narrow_share(onnx.load("out/part/model.onnx")) > 0.5


@platforms.needs_symlinks
def test_a_folder_that_holds_only_a_link_is_not_replaced(cli, encoder):
    Path("out").mkdir()
    Path("out/mine").symlink_to(encoder)
    assert "holds mine" in cli("quantize-dynamic in -o out", code=2).err and Path("out/mine").is_symlink()


@pytest.mark.parametrize("name", ["README.md", "config.json", "model.onnx"])
def test_an_output_that_the_user_has_edited_is_not_replaced(cli, encoder, name):
    cli("quantize-dynamic in -o out")
    file = Path("out", name)
    before = file.stat()
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    edited = files("out")
    assert f"{name} was changed" in cli("quantize-dynamic in -o out", code=2).err and files("out") == edited
    file.unlink()
    cli("quantize-dynamic in -o out")


def test_a_copy_of_an_output_is_listed_by_its_hashes_and_may_be_replaced(cli, encoder):
    cli("quantize-dynamic in -o first")
    shutil.copytree("first", "out", copy_function=shutil.copyfile)
    written = files("out")
    listed = written.pop("quantkit-files.txt").decode().splitlines()
    assert listed == [f"{hashlib.sha256(written[name]).hexdigest()}  {name}" for name in sorted(written)]
    cli("quantize-dynamic in -o out")


def test_a_list_with_no_hashes_covers_the_files_that_are_older_than_itself(cli, encoder):
    Path("out").mkdir()
    Path("out/README.md").write_text("A card")
    Path("out/quantkit-files.txt").write_text("README.md\n")
    os.utime("out/quantkit-files.txt", (2000, 2000))
    assert "README.md was changed" in cli("quantize-dynamic in -o out", code=2).err
    os.utime("out/README.md", (1000, 1000))
    cli("quantize-dynamic in -o out")


def test_a_list_with_no_hashes_covers_a_newer_copy_of_the_sources_file(cli, encoder):
    Path("out").mkdir()
    Path("out/quantkit-files.txt").write_text("config.json\n")
    os.utime("out/quantkit-files.txt", (2000, 2000))
    shutil.copyfile("in/config.json", "out/config.json")
    cli("quantize-dynamic in -o out")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows gives no change time")
def test_a_list_with_no_hashes_does_not_cover_an_older_file_that_was_moved_in(cli, encoder):
    Path("out").mkdir()
    card = Path("mine.md")
    card.write_text("My card")
    listing = Path("out/quantkit-files.txt")
    listing.write_text("README.md\n")
    card = card.rename("out/README.md")
    while card.stat().st_ctime_ns <= listing.stat().st_ctime_ns:  # the file system's clock is coarse
        card.chmod(0o644)
    assert "README.md was changed" in cli("quantize-dynamic in -o out", code=2).err


def test_a_mount_point_is_refused_before_any_work(cli, encoder, monkeypatch):
    monkeypatch.delattr(Path, "is_mount")  # Windows lacks it before Python 3.12
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "out")
    assert "mount point" in cli("quantize-dynamic in -o out", code=2).err


KILLED = """
import os, sys
from quantkit.cli.main import main

remaining = [int(sys.argv.pop(1))]
def counting(function):
    def call(*arguments):
        remaining[0] -= 1
        if remaining[0] == 0:
            os.kill(os.getpid(), 9)
        return function(*arguments)
    return call
os.rename, os.replace = counting(os.rename), counting(os.replace)
main()
"""


@pytest.mark.parametrize("move", [2, 3])
def test_the_next_run_restores_what_a_killed_one_had_moved_even_if_it_fails(cli, encoder, move):
    for name in ("models", "plans"):
        Path(name).mkdir()
    line = "quantize-dynamic in -o models/out --save-plan plans/plan.json"
    cli(line)
    earlier = files("models"), files("plans")
    done = subprocess.run([sys.executable, "-c", KILLED, str(move), *line.split(), "--exclude", "embedding"])
    assert done.returncode == platforms.KILLED and files("models/out") != files("models")
    cli(line, "--data", "absent", code=1)
    assert (files("models"), files("plans")) == earlier


def test_transformers_js_gets_its_names_and_its_config(cli, encoder):
    cli("quantize-dynamic in -o out --loader transformers.js")
    assert {"onnx/model_quantized.onnx", "onnx/model_quantized.onnx_data"} <= files("out").keys()
    assert json.loads(Path("out/config.json").read_text())["transformers.js_config"] == {
        "dtype": "q8",
        "use_external_data_format": {"model_quantized.onnx": 1},
    }
    assert oracles.session("out/onnx/model_quantized.onnx")
    assert "is a file" in cli("quantize-dynamic in/model.onnx -o q.onnx --loader transformers.js", code=2).err


def test_transformers_js_gets_the_merged_decoder_alone_and_compare_still_pairs_the_parts(cli, tmp_path):
    save_speech_model(tmp_path / "asr")
    config = json.loads(Path("asr/config.json").read_text())
    Path("asr/config.json").write_text(json.dumps(config | {"model_type": "whisper"}))
    cli("quantize-dynamic asr -o out --data clips --loader transformers.js --weight-only --weight-type int4 --force")
    assert {name for name in files("out") if ".onnx" in name} == {
        "onnx/encoder_model_q4.onnx",
        "onnx/decoder_model_merged_q4.onnx",
    }
    assert cli("compare asr out --data clips --json").json["check"]["task"] == "generate"


def with_one_buffer(session, ids, spelling, room=40):
    """As GenAI runs a decoder: each cache is one buffer, longer than the text, that is both read and written."""
    import onnxruntime as ort

    names = [each.name for each in session.get_inputs()[3:]]
    shape = (1, spelling.kv_heads, room, spelling.size)
    buffers = {name: ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, "f")) for name in names}
    results = []
    for start, stop in ((0, 20), (20, 21), (21, 22)):
        binding = session.io_binding()
        feed = {"input_ids": ids[:, start:stop], "attention_mask": np.ones((1, stop), int)}
        for name, array in (feed | {"position_ids": np.arange(start, stop)[None]}).items():
            binding.bind_cpu_input(name, np.ascontiguousarray(array))
        binding.bind_output("logits")
        for name, buffer in buffers.items():
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), buffer)
        session.run_with_iobinding(binding)
        results.append(binding.get_outputs()[0].numpy()[0])
    return np.concatenate(results)


@pytest.mark.parametrize("spelling", [Llama(), Llama(window=6, cap=2.0, kv_heads=1)], ids=["plain", "window"])
def test_genai_gets_a_cache_that_is_shared_in_place(cli, tmp_path, spelling):
    spelling.save(tmp_path / "lm")
    cli("quantize-dynamic lm -o out --loader genai --random 4")
    config = json.loads(Path("out/genai_config.json").read_text())
    decoder = config["model"]["decoder"]
    assert (decoder["num_key_value_heads"], decoder["head_size"]) == (spelling.kv_heads, spelling.size)
    assert config["search"]["past_present_share_buffer"]
    expected = logits_of(oracles.session("lm/model.onnx"), [0], [20, 1, 1])
    ids = np.random.default_rng(0).integers(64, size=(1, 22))
    assert oracles.decibels(expected, with_one_buffer(oracles.session("out/model.onnx"), ids, spelling)) > 25


def test_genai_gets_a_window_of_any_length_from_the_mask_itself(cli, tmp_path):
    Llama(window=50_000).save(tmp_path / "lm")
    config = json.loads(Path("lm/config.json").read_text())
    Path("lm/config.json").write_text(json.dumps(config | {"sliding_window": None, "max_position_embeddings": 1 << 17}))
    cli("quantize-dynamic lm -o out --loader genai --random 4")
    attributes = (each for node in onnx.load("out/model.onnx").graph.node for each in node.attribute)
    assert [each.i for each in attributes if each.name == "local_window_size"] == [-1, 50_000]


def test_genai_does_not_get_a_mask_that_no_window_describes(cli, tmp_path):
    Llama(prefix=100).save(tmp_path / "lm")
    refusal = cli("quantize-dynamic lm -o out --loader genai", code=2).err
    assert "neither causal nor a sliding window" in " ".join(refusal.split())


def test_what_genai_cannot_run_is_refused_before_any_sample_is_drawn(cli, encoder, tmp_path):
    assert "not one decoder" in cli("quantize-dynamic in -o out --loader genai", code=2).err
    Llama(forgets_after=12, window=6).save(tmp_path / "lm")
    refusal = cli("quantize-dynamic lm -o out --loader genai", code=2).err
    assert "GenAI cannot run it" in refusal and "Sampling" not in refusal and not Path("out").exists()


def test_a_folder_of_genais_builder_has_only_its_own_config(cli, tmp_path):
    Llama().save(tmp_path / "lm")
    model = onnx.load("lm/model.onnx")
    for value in model.graph.input[3:]:
        value.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    onnx.save(model, "lm/model.onnx")
    Path("lm/config.json").unlink()
    config = json.dumps({"model": {"decoder": {"head_size": 16}, "context_length": 64, "vocab_size": 64}})
    Path("lm/genai_config.json").write_text(config)
    assert cli("quantize-dynamic lm -o out --random 4 --json").json["check"]["task"] == "generate"
    assert Path("out/genai_config.json").read_text() == config


@platforms.needs_symlinks
def test_the_hubs_cache_may_keep_a_model_and_its_weights_in_different_folders(cli, encoder, tmp_path):
    for place, name in (("aa", "model.onnx"), ("bb", "model.onnx_data")):
        (tmp_path / "blobs" / place).mkdir(parents=True)
        (encoder / name).symlink_to((encoder / name).rename(tmp_path / "blobs" / place / "content"))
    cli("quantize-dynamic in -o out")
    assert oracles.sqnr(nets.encoder(), "out/model.onnx", nets.token_feeds()) > 25
