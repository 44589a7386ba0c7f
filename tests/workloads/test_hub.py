"""Models that are named as hf://OWNER/NAME, from a hub that the tests serve themselves."""

import json
import os
import shutil
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import nets
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import yaml
from mock_hub import TOKEN, Hub, commit_of

import quantkit
from quantkit.files.folders import contents_of
from quantkit.hub.address import Address
from quantkit.hub.optimum import task_of
from quantkit.hub.selection import choose_models

MODEL = nets.classifier().SerializeToString()
OTHER_MODEL = nets.classifier(seed=1).SerializeToString()
CARD = b"---\nbase_model:\n- some/ancestor\nlicense: mit\n---\n# The float model\n"
WANTED = {
    "onnx/model.onnx": MODEL,
    "README.md": CARD,
    "LICENSE": b"MIT",
    "config.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
    "1_Pooling/config.json": b'{"pooling_mode": "mean"}',
}
UNWANTED = [
    "onnx/model_fp16.onnx",
    "onnx/model_fp16.onnx_data",
    "onnx/model.int8.onnx",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "training_args.bin",
    "modeling.py",
]
FILES = WANTED | {name: name.encode() for name in UNWANTED}
CHECKPOINT = {
    "config.json": b'{"architectures": ["ResNetForImageClassification"]}',
    "README.md": CARD,
    "model.safetensors": b"weights",
    "pytorch_model.bin": b"pickle",
    "modeling.py": b"code",
}


def library_modules():
    """Lists the loaded modules of huggingface-hub, and those of ours that hold on to it."""
    prefixes = ("huggingface_hub", "quantkit.hub.repository", "quantkit.hub.optimum")
    return [name for name in sys.modules if name.startswith(prefixes)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serves a hub, and imports the library anew, because that is when it reads HF_ENDPOINT and HF_HOME."""
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
            patch.delenv(name)
        patch.setenv("HF_ENDPOINT", server.url)
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("no_proxy", "127.0.0.1")
        for name in library_modules():
            patch.delitem(sys.modules, name)
        library = import_module("huggingface_hub")
        assert library.HfApi().endpoint == server.url and library.hf_hub_url("a/b", "c").startswith(server.url)
        yield server
        for name in library_modules():
            del sys.modules[name]
    server.shutdown()
    server.server_close()


@pytest.fixture
def hub(server, monkeypatch):
    """Empties the hub and the cache."""
    server.clear()
    shutil.rmtree(os.environ["HF_HOME"], ignore_errors=True)
    # The library waits before it tries a request again.
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    return server


def hf_hub_download(repository, name):
    """Downloads a file as another program would."""
    return import_module("huggingface_hub").hf_hub_download(repository, name)


def test_only_the_float_model_and_its_companions_are_fetched_and_only_once(cli, hub):
    hub.add("acme/net", FILES)
    report = cli("quantize-dynamic hf://acme/net -o out --json").json
    assert sorted(hub.downloads) == sorted(WANTED)
    assert report["model"] == "hf://acme/net" and "snapshots" not in json.dumps(report)
    assert any("2 other files, such as modeling.py, training_args.bin" in note for note in report["notes"])
    assert contents_of(Path("out")) == sorted([*WANTED, "quantkit-files.txt"])
    assert not any(path.is_symlink() for path in Path("out").rglob("*"))
    card = Path("out/README.md").read_text("utf-8")
    header = yaml.safe_load(card.split("---\n")[1])
    assert header == {"license": "mit", "base_model": "acme/net", "base_model_relation": "quantized"}
    assert "| Source | acme/net |" in card and card.endswith("# The float model\n")

    # What another program puts into the cache is no part of the model.
    for name in UNWANTED:
        hf_hub_download("acme/net", name)
    hub.downloads.clear()
    cli("quantize-dynamic hf://acme/net -o out")
    assert not hub.downloads
    assert contents_of(Path("out")) == sorted([*WANTED, "quantkit-files.txt"])


@pytest.mark.parametrize("address", ["hf://acme/net", "hf://acme/net@main/onnx/model.onnx"])
@pytest.mark.parametrize(
    "line",
    [
        "quantize {} -o out --data samples.npy --dry-run",
        "quantize-static {} -o out --data samples.npy",
        "calibrate {} -o out --data samples.npy",
        "preprocess {} -o out",
        "inspect {}",
        "bench {} --runs 2",
        "compare {0} {0} --data samples.npy",
    ],
)
def test_every_command_takes_an_address_and_names_no_cache_path(cli, hub, project, line, address):
    hub.add("acme/net", FILES)
    printed = cli(line.format(address), "--json").out
    assert f'"{address}"' in printed and "snapshots" not in printed


def test_a_table_is_read_from_a_quantized_model_on_the_hub(cli, hub, project):
    cli("quantize-static model.onnx -o qdq.onnx --data samples.npy")
    hub.add("acme/net", {"model_int8.onnx": Path("qdq.onnx").read_bytes()})
    table = quantkit.export_table("hf://acme/net/model_int8.onnx", format="json").content
    assert table == quantkit.export_table("qdq.onnx", format="json").content


def test_a_program_that_opens_the_cached_model_is_compared(cli, hub):
    hub.add("acme/net", FILES)
    cli("quantize-dynamic hf://acme/net -o out")
    program = (
        "import sys, numpy, onnxruntime\n"
        "session = onnxruntime.InferenceSession(sys.argv[1])\n"
        "print(session.run(None, {session.get_inputs()[0].name: numpy.ones((1, 3, 16, 16), 'f')})[0].shape)\n"
    )
    cached = hf_hub_download("acme/net", "onnx/model.onnx")
    report = cli("compare hf://acme/net out --json --", sys.executable, "-c", program, cached).json
    assert report["status"] == "ok" and report["model"] == "hf://acme/net"


def test_an_address_may_stand_in_a_config_file_or_in_a_path(cli, hub):
    hub.add("acme/net", FILES)
    Path("settings").mkdir()
    Path("settings/run.toml").write_text('model = "hf://acme/net"')
    assert cli("inspect --config settings/run.toml --json").json["model"] == "hf://acme/net"
    assert quantkit.inspect(Path("hf://acme/net")).report["model"] == "hf://acme/net"


@pytest.mark.parametrize("revision", ["v2", "refs/pr/3", "refs%2Fpr%2F3", commit_of({"v2.onnx": MODEL})])
def test_a_revision_chooses_the_files(cli, hub, revision):
    hub.add("acme/net", FILES).revisions |= {"v2": {"v2.onnx": MODEL}, "refs/pr/3": {"v2.onnx": MODEL}}
    cli(f"inspect hf://acme/net@{revision}")
    assert hub.downloads == ["v2.onnx"]


@pytest.mark.parametrize(("address", "output"), [("", "out/onnx/model.onnx"), ("/onnx/model.onnx", "out")])
def test_side_files_are_found_by_the_names_that_the_model_gives(cli, hub, address, output):
    onnx.save(nets.classifier(), "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    files = {"onnx/model.onnx": Path("m.onnx").read_bytes(), "onnx/w.bin": Path("w.bin").read_bytes()}
    hub.add("acme/net", files | {"onnx/other.bin": b"other"})
    cli(f"preprocess hf://acme/net{address} -o out")
    assert sorted(hub.downloads) == sorted(files)
    feed = nets.feeds_for(nets.classifier(), 1)[0]
    expected = ort.InferenceSession(MODEL).run(None, feed)[0]
    np.testing.assert_allclose(ort.InferenceSession(output).run(None, feed)[0], expected, atol=1e-4)

    hub.add("acme/lacking", {"onnx/model.onnx": files["onnx/model.onnx"]})
    assert "'w.bin' is missing" in cli(f"inspect hf://acme/lacking{address}", code=1).err


def test_the_cache_is_never_overwritten(cli, hub):
    hub.add("acme/net", FILES)
    cached = Path(hf_hub_download("acme/net", "onnx/model.onnx"))
    for output in (cached, cached.resolve()):
        assert "is an input" in cli("quantize-dynamic hf://acme/net/onnx/model.onnx -o", output, code=2).err
    assert "overlaps" in cli("quantize-dynamic hf://acme/net -o", cached.parent, code=2).err
    assert cached.read_bytes() == MODEL


def test_unrelated_models_are_listed_before_any_download_and_one_can_be_named(cli, hub):
    files = {}
    for voice in ("en/amy/amy", "en/amy/ann", "de/eva/eva"):
        files |= {f"{voice}.onnx": MODEL, f"{voice}.onnx.json": json.dumps({"name": voice}).encode()}
    hub.add("acme/voices", files)
    error = " ".join(cli("inspect hf://acme/voices", code=1).err.split())
    assert "de/eva/eva.onnx, en/amy/amy.onnx, en/amy/ann.onnx" in error and "hf://acme/voices/de/eva/eva.onnx" in error
    assert "'en/amy/amy.onnx'" in cli("inspect hf://acme/voices/amy.onnx", code=1).err
    assert not hub.downloads
    cli("inspect hf://acme/voices/en/amy/amy.onnx")
    assert hub.downloads == ["en/amy/amy.onnx", "en/amy/amy.onnx.json"]


def test_a_recording_lets_several_models_be_one(cli, hub):
    hub.add("acme/pair", {"det.onnx": MODEL, "rec.onnx": OTHER_MODEL})
    assert "hf://acme/pair/det.onnx" in cli("quantize-dynamic hf://acme/pair -o out", code=1).err
    with quantkit.record("run"):
        for model in (MODEL, OTHER_MODEL):
            session = ort.InferenceSession(model)
            for feed in nets.feeds_for(nets.classifier()):
                session.run(None, feed)
    cli("quantize-dynamic hf://acme/pair -o out --data run")
    assert {"det.onnx", "rec.onnx"} < set(contents_of(Path("out")))


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        (["onnx/decoder_model_merged.onnx", "onnx/encoder_model.onnx"], ["onnx/encoder_model_q4.onnx"]),
        (["model.onnx"], ["onnx/model.onnx"]),
        (["onnx/model.onnx"], ["model_quantized.onnx", "onnx/model_qint8_arm64.onnx", "onnx/model_O2.onnx"]),
        (["fp32/net.onnx"], ["small/net-int8.onnx"]),
        (["model_fp16.onnx"], []),
    ],
)
def test_which_files_are_the_model(chosen, others):
    assert choose_models(Address("acme/net"), chosen + others, has_recording=False) == chosen


@pytest.mark.parametrize(
    ("model", "code", "message"),
    [
        ("hf://acme/missing", 1, "does not exist, or is private"),
        ("hf://acme/net@v9", 1, "has no revision 'v9'"),
        ("hf://acme/empty", 1, "has no ONNX file, and no config.json"),
        ("hf://acme/a--b", 1, "is not a valid name"),
        ("hf://net", 2, "hf://OWNER/NAME[@REVISION][/FILE.onnx]"),
        ("hf://acme/net/model.safetensors", 2, "hf://OWNER/NAME[@REVISION][/FILE.onnx]"),
        ("hf://acme/net@../model.onnx", 2, "hf://OWNER/NAME[@REVISION][/FILE.onnx]"),
    ],
)
def test_a_wrong_address_is_explained(cli, hub, model, code, message):
    hub.add("acme/net", FILES)
    hub.add("acme/empty", {"README.md": CARD})
    assert message in cli(f"inspect {model} --json", code=code).json["error"]


def test_no_other_form_uses_the_network(cli, hub):
    hub.add("acme/net-1.5", FILES)
    assert "hf://acme/net-1.5" in cli("inspect acme/net-1.5", code=1).err
    assert "hf://" not in cli("inspect acme/net.onnx", code=1).err
    Path("acme/net-1.5").mkdir(parents=True)
    Path("acme/net-1.5/model.onnx").write_bytes(MODEL)
    cli("inspect acme/net-1.5")
    assert not hub.requests


@pytest.mark.parametrize(("access", "message"), [("private", "or is private"), ("gated", "is gated")])
def test_a_closed_repository_needs_the_token(cli, hub, monkeypatch, access, message):
    hub.add("acme/net", FILES, access=access)
    error = cli("inspect hf://acme/net --json", code=1).json["error"]
    assert message in error and "HF_TOKEN" in error
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    outcome = cli("inspect hf://acme/net --verbose")
    assert TOKEN not in outcome.out + outcome.err


def test_a_broken_download_is_an_error_and_is_not_kept(cli, hub):
    repository = hub.add("acme/net", FILES, broken={"config.json"})
    assert "download of config.json failed" in cli("inspect hf://acme/net --json", code=1).json["error"]
    hub.is_down = True
    assert "config.json is not in the cache" in cli("inspect hf://acme/net --json", code=1).json["error"]
    hub.is_down = False
    repository.broken.clear()
    cli("preprocess hf://acme/net -o out")
    assert Path("out/config.json").read_bytes() == FILES["config.json"]


def test_the_cache_serves_with_a_warning_while_the_hub_is_down(cli, hub):
    hub.add("acme/net", FILES)
    cli("inspect hf://acme/net")
    hub.is_down = True
    assert "the cached commit" in cli("inspect hf://acme/net --json").json["warnings"][0]
    assert "cannot be reached" in cli("inspect hf://acme/other --json", code=1).json["error"]


def test_offline_mode_sends_nothing_and_chooses_as_an_online_run_does(cli, hub):
    hub.add("acme/pair", {"det.onnx": MODEL, "rec.onnx": OTHER_MODEL})
    hub.add("acme/net", FILES)
    cli("inspect hf://acme/pair/det.onnx")
    hf_hub_download("acme/net", "onnx/model.onnx")
    hub.requests.clear()
    program = (
        "import quantkit, sys\n"
        "for name in sys.argv[1:]:\n"
        "    try: print(quantkit.inspect('hf://acme/' + name).report['status'])\n"
        "    except quantkit.QuantkitError as error: print(error)\n"
    )
    command = [sys.executable, "-c", program, "pair/det.onnx", "net", "pair", "pair/rec.onnx", "other"]
    ending = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    named, by_another_program, whole, lacking, unknown = ending.stdout.splitlines()
    assert named == by_another_program == "ok"
    assert "holds 2 models" in whole and "rec.onnx is not in the cache" in lacking and "HF_HUB_OFFLINE" in unknown
    assert not hub.requests


def test_without_the_library_the_error_says_what_to_install(cli, hub, monkeypatch):
    for name in ("quantkit.hub.optimum", "quantkit.hub.repository"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install huggingface-hub" in cli("inspect hf://acme/net --json", code=1).json["error"]


@pytest.fixture
def exporter(tmp_path, monkeypatch):
    """Puts a stand-in for optimum-cli on the PATH, and returns the file in which it notes what each run could see."""
    if sys.platform == "win32":
        pytest.skip("The stand-in is a shell script.")
    (tmp_path / "bin").mkdir()
    (tmp_path / "exported.onnx").write_bytes(MODEL)
    script = tmp_path / "bin" / "optimum-cli"
    script.write_text(
        f'#!/bin/sh\necho "$@" offline=$HF_HUB_OFFLINE $(find -L . "$HF_HUB_CACHE" -type f) >> "{tmp_path}/runs"\n'
        'for output; do :; done\nmkdir "$output"\n'
        f'cp "{tmp_path}/exported.onnx" "$output/model.onnx" || {{ echo "ValueError: no such type"; exit 1; }}\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    return tmp_path / "runs"


def test_a_checkpoint_is_exported_once_out_of_reach_of_its_code_and_pickles(cli, hub, exporter):
    hub.add("acme/net", CHECKPOINT)
    for name in ("pytorch_model.bin", "modeling.py"):
        hf_hub_download("acme/net", name)
    for _ in range(2):
        assert cli("quantize-dynamic hf://acme/net -o out --json").json["model"] == "hf://acme/net"
    [run] = exporter.read_text().splitlines()
    assert "export onnx -m acme/net --task image-classification" in run and "offline=1" in run
    assert "./acme/net/model.safetensors" in run
    assert not any(word in run for word in ("pytorch_model.bin", "modeling.py", "trust-remote"))
    assert contents_of(Path("out")) == ["README.md", "config.json", "model.onnx", "quantkit-files.txt"]
    assert "base_model: acme/net\n" in Path("out/README.md").read_text("utf-8")


def test_a_failed_export_is_explained_and_is_not_kept(cli, hub, exporter):
    hub.add("acme/net", CHECKPOINT)
    Path("exported.onnx").unlink()
    assert "ValueError: no such type" in cli("inspect hf://acme/net --json", code=1).json["error"]
    Path("exported.onnx").write_bytes(MODEL)
    cli("inspect hf://acme/net")


@pytest.mark.parametrize("shard", [None, "pytorch_model.bin", "part-1.safetensors"])
def test_only_safetensors_are_exported(cli, hub, exporter, shard):
    files = CHECKPOINT | {"part-1.safetensors": b"shard"}
    del files["model.safetensors"]
    if shard:
        files["model.safetensors.index.json"] = json.dumps({"weight_map": {"weight": shard}}).encode()
    hub.add("acme/net", files)
    if shard == "part-1.safetensors":
        cli("inspect hf://acme/net")
        assert shard in exporter.read_text()
    else:
        assert "loads no pickle" in cli("inspect hf://acme/net --json", code=1).json["error"]
        assert not exporter.exists()
    assert "pytorch_model.bin" not in hub.downloads


def test_without_optimum_the_error_gives_the_commands(cli, hub, monkeypatch):
    hub.add("acme/net", CHECKPOINT)
    monkeypatch.setattr("shutil.which", lambda *given, **settings: None)
    error = cli("inspect hf://acme/net --json", code=1).json["error"]
    assert "`pip install optimum-onnx`" in error
    assert "`optimum-cli export onnx -m acme/net --task image-classification --library-name transformers" in error
    error = cli("inspect hf://acme/net@main --json", code=1).json["error"]
    assert f"`hf download acme/net --revision {commit_of(CHECKPOINT)} --local-dir net`" in error
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("architecture", "more", "tag", "files", "task"),
    [
        ("LlamaForCausalLM", {}, None, [], "text-generation-with-past"),
        ("MPNetForMaskedLM", {}, "sentence-similarity", ["modules.json"], "feature-extraction"),
        ("BertForSequenceClassification", {}, "text-ranking", ["modules.json"], "text-classification"),
        ("DetrForObjectDetection", {"is_encoder_decoder": True}, None, [], "object-detection"),
        ("MarianMTModel", {"is_encoder_decoder": True}, "translation", [], "text2text-generation-with-past"),
        ("DPTForDepthEstimation", {}, "depth-estimation", [], "depth-estimation"),
    ],
)
def test_the_task_of_an_export(architecture, more, tag, files, task):
    assert task_of({"architectures": [architecture], **more}, SimpleNamespace(pipeline_tag=tag, files=files)) == task
