"""Find the parts that generate text together, in the folder layouts of Optimum and Transformers.js."""

from collections.abc import Collection
from dataclasses import dataclass

from quantkit.core.errors import QuantkitError
from quantkit.data.generated import is_cache
from quantkit.graph.load import Source
from quantkit.graph.nodes import input_specs, name_of
from quantkit.workloads.bundle import Bundle, facts_of, plain_stem

_ENCODER = "encoder_model"
# Each layout names the decoder of the first step, and then that of later steps if it is another file.
_DECODER_LAYOUTS = (
    ("decoder_model_merged",),
    ("model",),
    ("decoder_model", "decoder_with_past_model"),
    ("decoder_model",),
)
_ENCODER_STATES = "encoder_hidden_states"


@dataclass(frozen=True)
class Chain:
    """A chain names the parts that generate text together. One decoder may serve the first and the later steps."""

    encoder: str | None
    first_step: str
    later_steps: str

    @property
    def parts(self) -> tuple[str, ...]:
        """Return the names of the parts in the order in which they run, each once."""
        names = [name for name in (self.encoder, self.first_step, self.later_steps) if name]
        return tuple(dict.fromkeys(names))


def are_named_as_a_chain(files: Collection[str]) -> bool:
    """Return whether each file has the name of another part of a model that generates text."""
    stems = set(map(plain_stem, files))
    known_stems = {_ENCODER}.union(*_DECODER_LAYOUTS)
    # A file called `model` is a decoder only where there is no encoder.
    has_encoder_and_model = _ENCODER in stems and "model" in stems
    return len(stems) == len(files) and stems <= known_stems and not has_encoder_and_model


def find_chains(bundle: Bundle) -> list[Chain]:
    """Work out from their file names how the parts of a bundle generate text, or refuse the bundle.

    There are two chains if the folder holds both a merged decoder and a split one.
    """
    names = {plain_stem(name): name for name in bundle.parts}
    if not are_named_as_a_chain(bundle.parts):
        files = ", ".join(name.removeprefix("onnx/") for name in bundle.parts)
        raise QuantkitError(
            f"{bundle.label}: quantkit does not know how {files} work together. "
            "Record a program that uses them, with `quantkit record`, and pass that as --data."
        )
    chains: list[Chain] = []
    chained_parts: set[str] = set()
    for stems in _DECODER_LAYOUTS:
        if not names.keys() >= set(stems):
            continue
        first_step = names[stems[0]]
        if any(chain.first_step == first_step for chain in chains):
            continue
        chain = Chain(names.get(_ENCODER), first_step, names[stems[-1]])
        chains.append(chain)
        chained_parts.update(chain.parts)
    if not chains or bundle.parts.keys() - chained_parts:
        raise _missing_part_error(bundle, "decoder_model")
    if _ENCODER not in names and _has_input(bundle.parts[chains[0].first_step], _ENCODER_STATES):
        raise _missing_part_error(bundle, _ENCODER)
    return chains


def repeated_by_merged_decoder(bundle: Bundle) -> list[str]:
    """Return the parts of the split decoder, if the folder has a merged one too."""
    if "decoder_model_merged" not in map(plain_stem, bundle.parts):
        return []
    return [name for name in bundle.parts if plain_stem(name) in ("decoder_model", "decoder_with_past_model")]


def _missing_part_error(bundle: Bundle, stem: str) -> QuantkitError:
    return QuantkitError(
        f"{bundle.label}: lacks {stem}.onnx, which its other parts need. Export the model again, or name one file."
    )


def _has_input(source: Source, name: str) -> bool:
    return any(spec.name == name for spec in input_specs(source.model))


def is_decoder(source: Source) -> bool:
    """Return whether a model predicts the next token from tokens alone, with no encoder."""
    if not _has_input(source, "input_ids") or _has_input(source, _ENCODER_STATES):
        return False
    has_logits = any(name_of(value) == "logits" for value in source.model.graph.outputs)
    architectures = facts_of(source).settings("config.json").get("architectures") or ()
    is_causal = any(str(name).endswith(("CausalLM", "LMHeadModel")) for name in architectures)
    # Optimum gives this name to a decoder that was exported without a cache.
    is_named = source.path is not None and source.path.stem == "decoder_model"
    has_cache = any(is_cache(spec.name) for spec in input_specs(source.model))
    return has_logits and (is_causal or is_named or has_cache)
