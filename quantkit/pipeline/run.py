"""A run takes the state through the list of algorithms, from float parts to built ones."""

from collections.abc import Callable, Iterable, Mapping

from quantkit.backend.context import ModelContext
from quantkit.core.events import detail, note, working_on
from quantkit.pipeline.algorithms import AFTER_CALIBRATION, UP_TO_CALIBRATION, builder_for
from quantkit.pipeline.config import PipelineConfig
from quantkit.pipeline.protocol import Algorithm, RunAlgorithm
from quantkit.pipeline.saturation import may_saturate, shows_saturation, with_seven_bits
from quantkit.pipeline.state import Part, State
from quantkit.report.models import Fitting
from quantkit.runtime.session import LoadFailure
from quantkit.workloads.workload import Workload


def initial_state(workload: Workload, contexts: Mapping[str, ModelContext], config: PipelineConfig) -> State:
    """Return the state on which no algorithm has acted yet."""
    parts = {name: Part(context) for name, context in contexts.items()}
    scheme = next(iter(contexts.values())).scheme
    calibration = config.ranges.calibration
    facts = Fitting(calibration.samples if calibration else 0)
    return State(workload, config, builder_for(scheme, config.skip), parts, facts)


def run_pipeline(initial: State, finish: Callable[[State], State]) -> State:
    """Run the algorithms, and run them again with 7-bit weights if the result saturates this CPU's kernels.

    `finish` turns the calibrated state into a built one. It is `run_after_calibration`, or a search that calls that.
    """
    state = finish(run_up_to_calibration(initial))
    if not may_saturate(state):
        return state
    try:
        state = state.opened()
    except LoadFailure:
        # The final check loads the float model first, and so can say which of the two is at fault.
        return state
    if not shows_saturation(state):
        return state
    note("Some sums of 8-bit weights overflow on this CPU, so the model is built again with 7-bit weights.")
    del state  # Two sets of models and sessions would double the memory.
    return finish(run_up_to_calibration(with_seven_bits(initial)))


def run_up_to_calibration(state: State) -> State:
    """Return the state with its samples drawn and each part's statistics collected."""
    return _run(UP_TO_CALIBRATION, state)


def run_after_calibration(state: State) -> State:
    """Return the state with a quantized model for each part. The calibrated state can be used again."""
    state = _run(AFTER_CALIBRATION, state.replanned())
    is_built = all(part.built for part in state.parts.values())
    with working_on(None if is_built else "Quantizing"):
        return state.built()


def _run(algorithms: Iterable[Algorithm], state: State) -> State:
    for algorithm in algorithms:
        if not isinstance(algorithm, RunAlgorithm):
            continue
        if algorithm.name in state.config.skip or not algorithm.is_wanted(state.config):
            continue
        reason = algorithm.why_not(state)
        if reason is None:
            detail(f"The step {algorithm.name} runs.")
            with working_on(algorithm.label):
                state = algorithm.apply(state)
        else:
            detail(f"The step {algorithm.name} does not run, because {reason}.")
            state = algorithm.left_out(state, reason)
    return state
