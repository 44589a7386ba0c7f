"""Export a repository that has no ONNX file, by running the user's own `optimum-cli` on its safetensors."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantkit.core.errors import QuantkitError
from quantkit.core.events import detail, note, working_on
from quantkit.files.text import read_json
from quantkit.hub.repository import Repository
from quantkit.hub.selection import choose_companions

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# An error quotes this much of the exporter's own.
_QUOTED_CHARACTERS = 240
# Each ending of a class's name in transformers stands for one of Optimum's tasks.
_TASK_BY_HEAD = {
    "ForCausalLM": "text-generation-with-past",
    "LMHeadModel": "text-generation-with-past",
    "ForMaskedLM": "fill-mask",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
    "ForAudioClassification": "audio-classification",
    "ForObjectDetection": "object-detection",
    "ForSemanticSegmentation": "semantic-segmentation",
    "ForCTC": "automatic-speech-recognition",
}


def exported(repository: Repository) -> Path:
    """Return the folder of a repository's export, which is made once for each commit."""
    address = repository.address
    destination = repository.assets / "export"
    if destination.is_dir():
        note(f"{address}: has no ONNX file, so its earlier export is used. Delete {destination} to export it again.")
        return destination
    if "config.json" not in repository.files:
        raise QuantkitError(
            f"{address}: has no ONNX file, and no config.json from which Optimum could export one. "
            "Export it with its own framework, and pass the result."
        )
    config = _json_object(repository, "config.json")
    library = "timm" if "pretrained_cfg" in config else "transformers"
    task = "image-classification" if library == "timm" else task_of(config, repository)
    flags = ["--task", task, "--library-name", library]
    by_hand = _commands(repository, flags)
    weights = _safetensors(repository)
    if not weights:
        raise QuantkitError(
            f"{address}: has no ONNX file and no safetensors weights, and quantkit loads no pickle, "
            f"which can run code. If you trust it, run {by_hand}."
        )
    # The environment that holds quantkit need not be active.
    program = shutil.which("optimum-cli") or shutil.which("optimum-cli", path=Path(sys.executable).parent)
    if program is None:
        packages = "optimum-onnx timm" if library == "timm" else "optimum-onnx"
        raise QuantkitError(
            f"{address}: has no ONNX file, and optimum-cli is not installed. Run `pip install {packages}`, "
            f"and then this command again. Or, in another environment, run {by_hand}."
        )

    companions = choose_companions(repository.files, [])
    names = [*companions, *weights]
    snapshot = repository.download(names)
    with tempfile.TemporaryDirectory(prefix="draft-", dir=repository.assets) as name:
        scratch = Path(name).absolute()
        draft = scratch / "export"
        command = [str(Path(program).absolute()), "export", "onnx", "-m", address.repository, *flags, str(draft)]
        with working_on("Exporting with optimum-cli"):
            process = _run_isolated(command, repository, snapshot, names, scratch)
        detail(process.stdout)
        if process.returncode or not any(draft.glob("*.onnx")):
            cause = _last_error(process.stdout) or f"exit code {process.returncode}"
            if "auto_map" in config:
                cause += "; the model comes with code of its own, which quantkit never runs"
            raise QuantkitError(
                f"{address}: optimum-cli failed to export it ({cause}). "
                f"--verbose shows its output. To export it yourself, run {by_hand}."
            )
        # Optimum leaves out the card and the settings of sentence-transformers.
        _copy_missing(companions, snapshot, draft)
        try:
            draft.rename(destination)
        except OSError:
            # A run beside this one may have finished the same export first.
            if not destination.is_dir():
                raise
    note(f"{address}: has no ONNX file, so optimum-cli exported it for {task}, to {destination}.")
    return destination


def task_of(config: Mapping[str, Any], repository: Repository) -> str:
    """Name Optimum's task for a model of transformers. Optimum cannot work that out from a folder."""
    architecture = str((config.get("architectures") or [""])[0])
    tag = repository.pipeline_tag
    if architecture.endswith("ForSequenceClassification"):
        return "audio-classification" if tag == "audio-classification" else "text-classification"
    # An embedding model of sentence-transformers often keeps the class that it was pretrained as.
    if "modules.json" in repository.files:
        return "feature-extraction"
    for head, task in _TASK_BY_HEAD.items():
        if architecture.endswith(head):
            return task
    if config.get("is_encoder_decoder"):
        if "num_mel_bins" in config or tag == "automatic-speech-recognition":
            return "automatic-speech-recognition-with-past"
        if architecture == "VisionEncoderDecoderModel":
            return "image-to-text-with-past"
        return "text2text-generation-with-past"
    return tag if tag and re.fullmatch(r"\w[\w-]*", tag) else "feature-extraction"


def _json_object(repository: Repository, name: str) -> dict[str, Any]:
    content = read_json(repository.download([name]) / name)
    if not isinstance(content, dict):
        raise QuantkitError(f"{repository.address}: its {name} holds no JSON object. Try another revision.")
    return content


def _safetensors(repository: Repository) -> list[str]:
    """List the files of the weights. The list is empty unless all the weights are in safetensors."""
    if _WEIGHTS in repository.files:
        return [_WEIGHTS]
    if _INDEX not in repository.files:
        return []
    shard_by_weight = _json_object(repository, _INDEX).get("weight_map", {})
    shards = sorted(set(map(str, shard_by_weight.values())))
    # transformers unpickles a shard that has any other extension.
    if shards and all(shard.endswith(".safetensors") and shard in repository.files for shard in shards):
        return [_INDEX, *shards]
    return []


def _commands(repository: Repository, flags: Sequence[str]) -> str:
    """Word the commands with which the user can make the same export."""
    address = repository.address
    name = address.repository.partition("/")[2]
    download = ""
    source = address.repository
    if address.revision:
        # optimum-cli takes no revision.
        download = f"`hf download {source} --revision {repository.commit} --local-dir {name}` and "
        source = name
    return f"{download}`optimum-cli export onnx -m {source} {' '.join(flags)} {name}-onnx`, and pass that folder"


def _run_isolated(
    command: Sequence[str], repository: Repository, snapshot: Path, names: Sequence[str], scratch: Path
) -> subprocess.CompletedProcess[str]:
    """Run the exporter offline, where it finds only the named files of the repository.

    The real cache may hold the repository's code and pickles too, if another program has downloaded them.
    """
    name = repository.address.repository
    working_folder = scratch / "work"
    cache = scratch / "hub"
    cached = cache / f"models--{name.replace('/', '--')}"
    # transformers reads OWNER/NAME as a folder, and timm looks it up in the cache.
    for folder in (working_folder / name, cached / "snapshots" / repository.commit):
        for file in names:
            _link((snapshot / file).resolve(), folder / file)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(repository.commit, "utf-8")
    return subprocess.run(
        command,
        cwd=working_folder,
        env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache)},
        # transformers may ask whether to run a repository's code, and must get no answer.
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )


def _copy_missing(names: Sequence[str], source: Path, destination: Path) -> None:
    """Copy those of the named files that the destination lacks."""
    for name in names:
        if not (destination / name).exists():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, destination / name)


def _link(file: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        link.symlink_to(file)
    except OSError:  # Windows lets only some users make links.
        shutil.copyfile(file, link)


def _last_error(output: str) -> str:
    """Return the start of the last line of a program's output that names an error, or else of its last line."""
    lines = output.strip().splitlines()
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception):", line)]
    last_line = (errors or lines or [""])[-1]
    return last_line[:_QUOTED_CHARACTERS].rstrip(". ")
