"""Which workload a model has. A file and the folder that holds it alone get the same one."""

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
from quantkit.workloads.single_pass import SinglePass
from quantkit.workloads.workload import Workload


def choose_workload(
    bundle: Bundle,
    runtime: Runtime,
    data: DataConfig,
    task: TaskName = "auto",
    whole_feeds: bool = False,
    checked_on: DataConfig | None = None,
) -> Workload:
    """With `whole_feeds`, the samples fill every input, so that a lone decoder runs as any other model."""
    paths = dict.fromkeys(each.path for each in (data, checked_on) if each and each.path and is_recording(each.path))
    recordings = [recording_of(path, bundle) for path in paths]
    if recordings and (len(bundle.parts) > 1 or any(_has_state(each, bundle) for each in recordings)):
        return Recorded(bundle, runtime, data, recordings)
    if len(bundle.parts) > 1:
        return Generation(bundle, runtime, data, find_chains(bundle))
    [(name, source)] = bundle.parts.items()
    if is_decoder(source) and not recordings and (task == "generate" or (task == "auto" and not whole_feeds)):
        return Generation(bundle, runtime, data, [Chain(None, name, name)])
    return SinglePass(bundle, runtime, data)


def _has_state(recording: Recording, bundle: Bundle) -> bool:
    [model] = (part.digest() for part in bundle.parts.values())
    return any(
        each.link and each.link.model == model for call in recording.calls_of(model) for each in call.inputs.values()
    )


def brings_whole_feeds(bundle: Bundle, data: DataConfig) -> tuple[DataConfig, bool]:
    """Whether a lone decoder's samples bring their own cache, and a config that still yields them all."""
    source = next(iter(bundle.parts.values()))
    if len(bundle.parts) > 1 or not is_decoder(source) or is_recording(data.path):
        return data, False
    data, names = first_input_names(data)
    return data, names >= {spec.name for spec in input_specs(source.model)}
