"""Finding a model's parts, in the layouts of Optimum and Transformers.js."""

import re
from dataclasses import dataclass
from pathlib import Path

import onnx

from quantkit.core.errors import QuantkitError
from quantkit.core.events import note
from quantkit.data.facts import ModelFacts
from quantkit.data.generated import is_cache
from quantkit.graph.load import ModelSource, Source, load
from quantkit.graph.nodes import input_specs, name_of

# Exports in other precisions, or already optimised, that lie beside the float files.
_OTHER_PRECISION = re.compile(r"_(fp16|bf16|quantized|u?int[48]|q[1248](f16)?|bnb4|O[1-4]|qu?int8_\w+)$")
_ENCODER = "encoder_model"
_DECODERS = (("decoder_model_merged",), ("model",), ("decoder_model", "decoder_with_past_model"), ("decoder_model",))


@dataclass(frozen=True)
class Chain:
    """The parts that generate text together, by their names in the bundle."""

    encoder: str | None
    first_step: str
    later_steps: str

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.encoder, self.first_step, self.later_steps))))


@dataclass(frozen=True)
class Bundle:
    label: str
    # By their paths within the folder.
    parts: dict[str, Source]
    # None for a model that was given as a file.
    folder: Path | None
    # Each way in which the parts generate text. There is none for other models.
    chains: tuple[Chain, ...] = ()

    @property
    def entry(self) -> Source:
        """The part that samples are fed to."""
        return self.parts[self.chains[0].parts[0]] if self.chains else next(iter(self.parts.values()))

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())


def open_bundle(model: ModelSource, generates: bool = True) -> Bundle:
    """Without `generates`, a lone decoder is taken as any other model, for samples that bring their own cache."""
    if isinstance(model, onnx.ModelProto) or not Path(model).is_dir():
        source = load(model)
        name = source.path.name if source.path else "model.onnx"
        return Bundle(
            source.label, {name: source}, None, (Chain(None, name, name),) if generates and _is_decoder(source) else ()
        )
    folder = Path(model)
    files = _float_files(folder)
    names = {file.stem: file.relative_to(folder).as_posix() for file in files}
    known = {_ENCODER, *(stem for stems in _DECODERS for stem in stems)}
    if len(files) > 1 and (names.keys() - known or names.keys() >= {_ENCODER, "model"}):
        raise QuantkitError(
            f"{folder}: quantkit does not know how {', '.join(file.name for file in files)} work together. "
            f"Quantize each file by itself, with a --reader for its inputs."
        )
    parts = {name: load(folder / name) for name in names.values()}
    if (
        len(files) == 1
        and not files[0].stem.startswith(("decoder_", _ENCODER))
        and not _is_decoder(parts[names[files[0].stem]])
    ):
        return Bundle(str(folder), parts, folder)
    chains: list[Chain] = []
    for stems in _DECODERS if names.keys() <= known else [tuple(names)]:
        if names.keys() >= set(stems) and all(names[stems[0]] != chain.first_step for chain in chains):
            chains.append(Chain(names.get(_ENCODER), names[stems[0]], names[stems[-1]]))
    missing = (
        "decoder_model" if not chains or parts.keys() - {name for chain in chains for name in chain.parts} else None
    )
    if chains and _ENCODER not in names and _has_input(parts[chains[0].first_step], "encoder_hidden_states"):
        missing = _ENCODER
    if missing:
        raise QuantkitError(
            f"{folder}: lacks {missing}.onnx, which its other parts need. Export the model again, or name one file."
        )
    return Bundle(str(folder), parts, folder, tuple(chains))


def _float_files(folder: Path) -> list[Path]:
    files = sorted(folder.glob("[!.]*.onnx")) or sorted(folder.glob("onnx/[!.]*.onnx"))
    if not files:
        raise QuantkitError(
            f"{folder}: holds no .onnx file. Export the model first, as with `optimum-cli export onnx -m FOLDER OUT`."
        )
    plain = [file for file in files if not _OTHER_PRECISION.search(file.stem)]
    if plain and len(plain) < len(files):
        others = ", ".join(file.name for file in files if file not in plain)
        note(f"{folder}: its files in other precisions are left out: {others}.")
    return plain or files


def _has_input(source: Source, name: str) -> bool:
    return any(spec.name == name for spec in input_specs(source.model))


def _is_decoder(source: Source) -> bool:
    """Whether it predicts the next token, from tokens alone."""
    if not _has_input(source, "input_ids") or _has_input(source, "encoder_hidden_states"):
        return False
    has_logits = any(name_of(value) == "logits" for value in source.model.graph.outputs)
    config = ModelFacts((), {}, source.path.absolute().parent if source.path else None).settings("config.json")
    causal = any(str(name).endswith(("CausalLM", "LMHeadModel")) for name in config.get("architectures") or ())
    return has_logits and (causal or any(is_cache(spec.name) for spec in input_specs(source.model)))
