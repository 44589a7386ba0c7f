"""Which parts generate text together, in the layouts of Optimum and Transformers.js."""

from dataclasses import dataclass

from quantkit.core.errors import QuantkitError
from quantkit.data.generated import is_cache
from quantkit.graph.load import Source
from quantkit.graph.nodes import input_specs, name_of
from quantkit.workloads.bundle import Bundle, facts_of, plain_stem

_ENCODER = "encoder_model"
_DECODERS = (("decoder_model_merged",), ("model",), ("decoder_model", "decoder_with_past_model"), ("decoder_model",))
_STATES = "encoder_hidden_states"


@dataclass(frozen=True)
class Chain:
    """The parts that generate text together, by their names in the bundle."""

    encoder: str | None
    first_step: str
    later_steps: str

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.encoder, self.first_step, self.later_steps))))


def find_chains(bundle: Bundle) -> list[Chain]:
    """For a bundle of several parts. A folder may hold a merged decoder and a split one."""
    names = {plain_stem(name): name for name in bundle.parts}
    known = {_ENCODER, *(stem for stems in _DECODERS for stem in stems)}
    if len(names) < len(bundle.parts) or names.keys() - known or names.keys() >= {_ENCODER, "model"}:
        files = ", ".join(name.removeprefix("onnx/") for name in bundle.parts)
        raise QuantkitError(
            f"{bundle.label}: quantkit does not know how {files} work together. "
            "Record a program that uses them, with `quantkit record`, and pass that as --data."
        )
    chains: list[Chain] = []
    for stems in _DECODERS:
        if names.keys() >= set(stems) and all(names[stems[0]] != chain.first_step for chain in chains):
            chains.append(Chain(names.get(_ENCODER), names[stems[0]], names[stems[-1]]))
    if not chains or bundle.parts.keys() - {name for chain in chains for name in chain.parts}:
        raise _lacks(bundle, "decoder_model")
    if _ENCODER not in names and _has_input(bundle.parts[chains[0].first_step], _STATES):
        raise _lacks(bundle, _ENCODER)
    return chains


def repeated_by_merged_decoder(bundle: Bundle) -> list[str]:
    """Return the parts of the split decoder, if the folder has a merged one too."""
    if "decoder_model_merged" not in map(plain_stem, bundle.parts):
        return []
    return [name for name in bundle.parts if plain_stem(name) in ("decoder_model", "decoder_with_past_model")]


def _lacks(bundle: Bundle, stem: str) -> QuantkitError:
    return QuantkitError(
        f"{bundle.label}: lacks {stem}.onnx, which its other parts need. Export the model again, or name one file."
    )


def _has_input(source: Source, name: str) -> bool:
    return any(spec.name == name for spec in input_specs(source.model))


def is_decoder(source: Source) -> bool:
    """Whether it predicts the next token, from tokens alone."""
    if not _has_input(source, "input_ids") or _has_input(source, _STATES):
        return False
    has_logits = any(name_of(value) == "logits" for value in source.model.graph.outputs)
    architectures = facts_of(source).settings("config.json").get("architectures") or ()
    is_causal = any(str(name).endswith(("CausalLM", "LMHeadModel")) for name in architectures)
    # As Optimum names a decoder that was exported without a cache.
    is_named = source.path is not None and source.path.stem == "decoder_model"
    return has_logits and (is_causal or is_named or any(is_cache(spec.name) for spec in input_specs(source.model)))
