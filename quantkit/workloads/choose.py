"""Choose a model's workload. A file gets the same one as a folder that holds only that file."""

from quantkit.core.errors import QuantkitError
from quantkit.data.config import DataConfig
from quantkit.data.dataset import first_input_names
from quantkit.data.recording import Recording, is_recording
from quantkit.graph.nodes import input_specs
from quantkit.options.catalog import TaskName
from quantkit.runtime.providers import Runtime
from quantkit.workloads.bundle import Bundle, recording_of
from quantkit.workloads.chains import Chain, find_chains, is_decoder
from quantkit.workloads.generation.workload import Generation
from quantkit.workloads.recorded import Recorded
from quantkit.workloads.separate import SeparateParts
from quantkit.workloads.single_pass import SinglePass
from quantkit.workloads.workload import Workload


def choose_workload(
    bundle: Bundle,
    runtime: Runtime,
    data: DataConfig,
    task: TaskName = "auto",
    whole_feeds: bool = False,
    checked_on: DataConfig | None = None,
    has_only_ranges: bool = False,
) -> Workload:
    """Decide whether a model is replayed from a recording, generates text, or answers in a single pass.

    With `whole_feeds`, the samples fill every input, so that a lone decoder runs like any other model.
    With `has_only_ranges`, stored ranges take the place of samples, so it need not be known how the parts are fed.
    """
    paths = []
    for config in (data, checked_on):
        if config and config.path and is_recording(config.path):
            paths.append(config.path)
    recordings = [recording_of(path, bundle) for path in dict.fromkeys(paths)]
    if recordings and (len(bundle.parts) > 1 or any(_has_state(recording, bundle) for recording in recordings)):
        return Recorded(bundle, runtime, data, recordings)
    if len(bundle.parts) > 1:
        try:
            chains = find_chains(bundle)
        except QuantkitError:
            if not has_only_ranges:
                raise
            return SeparateParts(bundle, runtime, data)
        return Generation(bundle, runtime, data, chains)
    [(name, source)] = bundle.parts.items()
    should_generate = task == "generate" or (task == "auto" and not whole_feeds)
    if is_decoder(source) and not recordings and should_generate:
        return Generation(bundle, runtime, data, [Chain(None, name, name)])
    return SinglePass(bundle, runtime, data)


def _has_state(recording: Recording, bundle: Bundle) -> bool:
    """Return whether the program fed an output of the bundle's only part back into that part."""
    [model] = (part.digest() for part in bundle.parts.values())
    for call in recording.calls_of(model):
        if any(given.link and given.link.model == model for given in call.inputs.values()):
            return True
    return False


def brings_whole_feeds(bundle: Bundle, data: DataConfig) -> tuple[DataConfig, bool]:
    """Return a data config, and whether a lone decoder's samples fill all its inputs, the cache included.

    Finding out reads the first sample. The returned config still yields that sample, so use it in place of `data`.
    """
    source = next(iter(bundle.parts.values()))
    if len(bundle.parts) > 1 or not is_decoder(source) or is_recording(data.path):
        return data, False
    data, names = first_input_names(data)
    return data, names >= {spec.name for spec in input_specs(source.model)}
