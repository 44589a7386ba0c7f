"""Which workload a model has. A file and the folder that holds it alone get the same one."""

from quantkit.core.options import TaskName
from quantkit.data.config import DataConfig
from quantkit.data.dataset import first_input_names
from quantkit.graph.nodes import input_specs
from quantkit.runtime.providers import Runtime
from quantkit.workloads.bundle import Bundle
from quantkit.workloads.generation.chains import Chain, find_chains, is_decoder
from quantkit.workloads.generation.workload import Generation
from quantkit.workloads.single_pass import SinglePass
from quantkit.workloads.workload import Workload


def choose_workload(
    bundle: Bundle, runtime: Runtime, data: DataConfig, task: TaskName = "auto", whole_feeds: bool = False
) -> Workload:
    """With `whole_feeds`, the samples fill every input, so that a lone decoder runs as any other model."""
    if len(bundle.parts) > 1:
        return Generation(bundle, runtime, data, find_chains(bundle))
    [(name, source)] = bundle.parts.items()
    if is_decoder(source) and (task == "generate" or (task == "auto" and not whole_feeds)):
        return Generation(bundle, runtime, data, [Chain(None, name, name)])
    return SinglePass(bundle, runtime, data)


def brings_whole_feeds(bundle: Bundle, data: DataConfig) -> tuple[DataConfig, bool]:
    """Whether a lone decoder's samples bring their own cache, and a config that still yields them all."""
    source = next(iter(bundle.parts.values()))
    if len(bundle.parts) > 1 or not is_decoder(source):
        return data, False
    data, names = first_input_names(data)
    return data, names >= {spec.name for spec in input_specs(source.model)}
