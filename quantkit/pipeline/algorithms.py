"""This list of algorithms decides what runs, and in which order.

Options add algorithms, and none takes another's place. Only those that edit the assignment decide a layer's precision,
and none of them changes what a plan has pinned.
"""

from collections.abc import Collection

from quantkit.algorithms.activation_ranges import ActivationRanges, RangeSearch
from quantkit.algorithms.bias_correction import BiasCorrection
from quantkit.algorithms.equalization.algorithm import Equalization
from quantkit.algorithms.float16_peaks import Float16Peaks
from quantkit.algorithms.fusion import Fusion
from quantkit.algorithms.lowering import LayerLowering, TargetLowering
from quantkit.algorithms.mixed_precision.algorithm import MixedBits, PrecisionRepair, PrecisionRescue
from quantkit.algorithms.per_token.algorithm import InputRanges, InputScaleChoice, TokenScales
from quantkit.algorithms.reconstruction.choice import HighEffort, PlannedReconstruction, Reconstruction
from quantkit.algorithms.smoothquant.algorithm import FeatureStandardisation, SmoothQuant, TableStandardisation
from quantkit.algorithms.steady_inputs import SteadyInputs
from quantkit.algorithms.weight_rounding import CarefulRounding, GptqRounding, PairLimit, TrainedWeights
from quantkit.backend.plan.scheme import Scheme
from quantkit.pipeline.build import Builder
from quantkit.pipeline.calibration import Calibrate, DrawSamples
from quantkit.pipeline.plan_file import FollowChosenPlan, FollowPlan
from quantkit.pipeline.protocol import Algorithm, BuildAlgorithm
from quantkit.pipeline.state import State

UP_TO_CALIBRATION: tuple[Algorithm, ...] = (
    FollowPlan(),
    Fusion(),
    DrawSamples(),
    SteadyInputs(),
    Calibrate(),
    Float16Peaks(),
)
AFTER_CALIBRATION: tuple[Algorithm, ...] = (
    FollowChosenPlan(),
    # In each build, these rewrite a copy of the float model so that it computes the same and quantizes better.
    TableStandardisation(),
    LayerLowering(),
    FeatureStandardisation(),
    Equalization(),
    SmoothQuant(),
    TargetLowering(),
    # These then find the quantization parameters, the integer weights and the biases of that copy.
    RangeSearch(),
    ActivationRanges(),
    PairLimit(),
    TokenScales(),
    CarefulRounding(),
    GptqRounding(),
    InputRanges(),
    TrainedWeights(),
    BiasCorrection(),
    Reconstruction(),
    # Once in a run, these choose each layer's precision and rounding. They build the parts as often as they need.
    MixedBits(),
    InputScaleChoice(),
    PrecisionRepair(),
    PrecisionRescue(),
    PlannedReconstruction(),
    HighEffort(),
)
ALGORITHMS = (*UP_TO_CALIBRATION, *AFTER_CALIBRATION)


def scheme_without(scheme: Scheme, skip: Collection[str]) -> Scheme:
    """Return the scheme with the settings of the skipped algorithms switched off."""
    for algorithm in ALGORITHMS:
        if algorithm.name in skip:
            scheme = algorithm.switched_off(scheme)
    return scheme


def builder_for(scheme: Scheme, skip: Collection[str] = ()) -> Builder:
    """Return a builder that runs each build algorithm that is not skipped."""
    builder = Builder()
    for algorithm in ALGORITHMS:
        if isinstance(algorithm, BuildAlgorithm) and algorithm.name not in skip:
            builder = algorithm.apply(builder, scheme)
    return builder


def why_none_acts(name: str, state: State) -> str | None:
    """Return the reason of the first algorithm of this name, unless one of that name may act."""
    reasons = []
    for algorithm in ALGORITHMS:
        if algorithm.name != name:
            continue
        reason = algorithm.why_not(state)
        if reason is None:
            return None
        reasons.append(reason)
    return reasons[0]
