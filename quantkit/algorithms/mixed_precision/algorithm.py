"""The three algorithms that give some layers more precision take their places in the pipeline here."""

from quantkit.algorithms.mixed_precision.mixed_bits import sensitive_layers
from quantkit.algorithms.mixed_precision.repair import repair
from quantkit.algorithms.mixed_precision.rescue import rescue
from quantkit.pipeline.config import PipelineConfig
from quantkit.pipeline.protocol import NOT_CALIBRATED, RunAlgorithm
from quantkit.pipeline.state import State


class MixedBits(RunAlgorithm):
    """The layers of a 4-bit model that rounding disturbs most keep 8 bits."""

    name = "mixed-bits"
    label = "Choosing the layers that keep 8 bits"

    def is_wanted(self, config: PipelineConfig) -> bool:
        return config.plan is None

    def why_not(self, state: State) -> str | None:
        return None if state.scheme.weight_type == "int4" else "no weights have fewer than 8 bits"

    def apply(self, state: State) -> State:
        return state.reassigned({name: sensitive_layers(part.draft) for name, part in state.parts.items()})


class PrecisionRepair(RunAlgorithm):
    """Where a few quantizers cause most of the error, their layers get more precision if that costs little speed."""

    name = "repair"
    label = "Looking for layers that need more precision"

    def is_wanted(self, config: PipelineConfig) -> bool:
        return not config.has_fixed_precisions

    def why_not(self, state: State) -> str | None:
        return None if state.has_calibrated_layers else NOT_CALIBRATED

    def apply(self, state: State) -> State:
        return repair(state)


class PrecisionRescue(RunAlgorithm):
    """A model that is close to noise gets more precision, whatever that costs in speed."""

    name = "repair"
    label = "Trying out the quantized model"

    def is_wanted(self, config: PipelineConfig) -> bool:
        # A search goes on to float by itself, as far as its gates need.
        return not config.has_fixed_precisions and not config.searches

    def why_not(self, state: State) -> str | None:
        if state.scheme.kind == "float16":
            return "no layer is on integers"
        has_synthetic_inputs = state.drawn is not None and not state.drawn.evaluator.dataset.real
        if not (state.workload.is_judged_by_sqnr or has_synthetic_inputs):
            return "generated text is not judged by its SQNR"
        return None

    def apply(self, state: State) -> State:
        return rescue(state)
