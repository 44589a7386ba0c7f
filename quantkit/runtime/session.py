"""Open inference sessions that never fall back quietly, and whose errors read as one line."""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
import onnxruntime as ort

from quantkit.core.errors import QuantkitError, full_temporary_folder, one_line
from quantkit.core.events import warn
from quantkit.core.types import Array, Feed
from quantkit.report.figures import counted
from quantkit.runtime.custom_ops import register_custom_ops
from quantkit.runtime.plugins import chosen_device
from quantkit.runtime.providers import CPU, RUNTIME_VERSION, Runtime, load_libraries

if TYPE_CHECKING:
    from quantkit.runtime.handover import Handover

# With this config, Q/DQ nodes are not fused into integer kernels, so quantization is simulated in float.
SIMULATED = {"session.disable_quant_qdq": "1"}
# With this config, x86 uses slower integer kernels whose sums do not saturate.
UNSATURATED = {"session.x64quantprecision": "1"}
# With this config, a session keeps the weights as they are, and does not lay them out for its kernels beforehand.
UNPACKED = {"session.disable_prepacking": "1"}
# Packing weights holds a second copy of them, which a large model cannot afford.
_LARGEST_PACKED = 1 << 30
_OPTIMIZATION_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "fused": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


class RuntimeFailure(QuantkitError):
    """The runtime refused a model."""


class LoadFailure(RuntimeFailure):
    """The runtime could not open a session of a model."""


class RunFailure(RuntimeFailure):
    """A session failed on the inputs that it was given."""


_Result = TypeVar("_Result")


def first_accepted(run: Callable[[Feed], _Result], feeds: Iterable[Feed]) -> tuple[Feed, _Result] | None:
    """Return the first feed that a model runs on, with its result, or None if the model fails on them all."""
    for feed in feeds:
        try:
            return feed, run(feed)
        except RunFailure:
            continue
    return None


@dataclass(frozen=True)
class Settings:
    """The settings say how one session optimises its graph and manages memory, and what files it writes."""

    optimize: Literal["none", "fused", "all"] = "all"
    config: Mapping[str, str] = field(default_factory=dict)
    # Turn this off where many sessions live briefly, or outputs outlive their session.
    arena: bool = True
    # Turn this off where most tensors are outputs: a planned block then saves nothing, and fragments the arena.
    plan_memory: bool = True
    save_optimized: Path | None = None
    profile_prefix: Path | None = None


class Session:
    """A session wraps the runtime's own. It checks that the chosen provider runs the model, and explains failures."""

    def __init__(
        self, model: "Handover | Path", runtime: Runtime, label: str, settings: Settings | None = None
    ) -> None:
        self.label = label
        self._runtime = runtime
        # The count of runs tells those of a profile apart.
        self.runs = 0
        settings = settings or Settings()
        if not isinstance(model, Path) and model.weight_bytes > _LARGEST_PACKED:
            settings = replace(settings, config={**settings.config, **UNPACKED})
        options = _options(runtime, settings)
        source: str | bytes
        if isinstance(model, Path):
            source = str(model)
        else:
            source = model.graph
            # The runtime copies these while it loads.
            weights = [ort.OrtValue.ortvalue_from_numpy(array) for array in model.arrays.values()]
            if weights:
                options.add_external_initializers(list(model.arrays), weights)
            if model.folder is not None:
                options.add_session_config_entry("session.model_external_initializers_file_folder_path", model.folder)
        load_libraries(runtime.name)
        device = chosen_device(runtime.provider, runtime.options) if runtime.is_plugin else None
        try:
            if device:
                options.add_provider_for_devices(*device)
            providers = None if runtime.is_plugin else runtime.providers()
            self._session = ort.InferenceSession(source, options, providers=providers, enable_fallback=0)
        except Exception as error:
            library = None if runtime.provider == CPU else _missing_library(str(error))
            if library:
                raise _did_not_start(runtime, library) from error
            if settings.save_optimized and re.search("writ|space|serializ", str(error), re.IGNORECASE):
                raise full_temporary_folder(OSError(_cause(error).rstrip("."))) from error
            raise LoadFailure(f"{label}: {_explain_load(error)}") from error
        if runtime.provider not in self._session.get_providers():
            raise _did_not_start(runtime, _missing_library(_log_of(source, options, providers)))
        # Sessions with fewer optimisations run pieces of a model, for which a fallback is not worth reporting.
        if runtime.provider != CPU and settings.optimize == "all":
            self._report_fallback()
        self.output_types: dict[str, str] = {output.name: output.type for output in self._session.get_outputs()}
        inputs = self._session.get_inputs()
        self._containers = {spec.name: spec.type for spec in inputs if spec.type.startswith(("seq", "map"))}
        self._float16_inputs = {spec.name for spec in inputs if spec.type == "tensor(float16)"}

    def _rounded(self, feed: Feed) -> Feed:
        """Round a feed to float16 where this model takes that and its float original did not, as for a cache."""
        names = [name for name in self._float16_inputs.intersection(feed) if feed[name].dtype == np.float32]
        return feed | {name: feed[name].astype(np.float16) for name in names}

    def _unpacked(self, feed: Feed) -> dict[str, Any]:
        """Return a feed with its sequence and map inputs as the lists and dicts that the runtime takes."""
        containers = {name: _as_container(feed[name], kind) for name, kind in self._containers.items()}
        return self._rounded(feed) | containers

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """Run the model, and return the named outputs, or else all of them."""
        names = list(outputs or self.output_types)
        self.runs += 1
        try:
            return dict(zip(names, self._session.run(names, self._unpacked(feed)), strict=True))
        except Exception as error:
            raise RunFailure(
                f"{self.label}: fails to run: "
                f"{_cause(error)} Check the inputs' shapes and values (--input-shape, --size)."
            ) from error

    def bound(self, feed: Feed) -> Callable[[], object]:
        """Return a function that runs this feed, for timing. It is run once here, so that a bad feed is explained.

        On a GPU, the inputs and outputs stay on the device, so that copies are not timed.
        """
        self.run(feed)
        device = {"cuda": "cuda", "tensorrt": "cuda", "directml": "dml"}.get(self._runtime.name)
        if device is not None:
            return self.bound_on(device, int(self._runtime.options.get("device_id", 0)), feed)
        unpacked = self._unpacked(feed)

        def run() -> object:
            self.runs += 1
            return self._session.run(None, unpacked)

        return run

    def bound_on(self, device: str, device_id: int, feed: Feed) -> Callable[[], object]:
        """Copy a feed to a device, and return a function that runs it there and waits for the outputs."""
        binding = self._session.io_binding()
        for name, array in self._rounded(feed).items():
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array, device, device_id))
        for name in self.output_types:
            binding.bind_output(name, device, device_id)

        def run() -> object:
            self.runs += 1
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            return binding

        return run

    def nodes_on_cpu(self) -> int | None:
        """Return how many nodes the provider left to the CPU, or None if this runtime cannot tell."""
        if self._runtime.provider == CPU:
            return 0
        placed = self._placement()
        return None if placed is None else placed[CPU]

    def _placement(self) -> Counter[str] | None:
        """Count the nodes that each provider runs, or return None if this runtime cannot tell."""
        if not hasattr(self._session, "get_provider_graph_assignment_info"):
            return None
        counts: Counter[str] = Counter()
        for subgraph in self._session.get_provider_graph_assignment_info():
            for _ in subgraph.get_nodes():
                counts[subgraph.ep_name] += 1
        return counts

    def _report_fallback(self) -> None:
        """Warn if the provider left some nodes to the CPU, and fail if it left them all."""
        placed = self._placement()
        name = self._runtime.name
        if placed is None or not placed[CPU]:
            return
        if placed[CPU] == placed.total():
            raise QuantkitError(
                f"{self.label}: the provider {name!r} took none of its nodes, so all would run on the CPU. "
                "Check --provider-option, and that the model was made for this target."
            )
        warn(f"{self.label}: {counted(placed[CPU], 'node')} fell back from {name} to the CPU.")

    def end_profiling(self) -> Path:
        """Stop profiling, and return the file that holds the profile."""
        return Path(self._session.end_profiling())


def _as_container(record: Array, kind: str) -> Any:
    """Convert a structured array to the list or the dict that a type such as `map(int64,tensor(float))` asks for."""
    if not isinstance(record, np.ndarray):
        return record
    element = re.findall(r"tensor\((\w+)\)", kind)[-1]
    dtype = {"float": "float32", "double": "float64", "string": "object"}.get(element, element)
    entries = {key: np.asarray(record[key], dtype) for key in record.dtype.names or ()}
    if kind.startswith("seq"):
        return list(entries.values())
    if kind.startswith("map(string"):
        return {key: value.item() for key, value in entries.items()}
    return {int(key): value.item() for key, value in entries.items()}


def _options(runtime: Runtime, settings: Settings) -> Any:
    """Build the runtime's SessionOptions. Its own logging is silenced, since failures are explained here."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = _OPTIMIZATION_LEVELS[settings.optimize]
    options.intra_op_num_threads = runtime.threads or 0
    options.enable_cpu_mem_arena = settings.arena
    options.enable_mem_pattern = settings.plan_memory and runtime.name != "directml"
    # Threads that spin after a run take the cores from the next session, or from numpy.
    config = {"session.force_spinning_stop": "1", **settings.config}
    if runtime.provider != CPU:
        config["session.record_ep_graph_assignment_info"] = "1"
    if settings.save_optimized:
        options.optimized_model_filepath = str(settings.save_optimized)
        config["session.optimized_model_external_initializers_file_name"] = "weights"
    if settings.profile_prefix:
        options.enable_profiling = True
        options.profile_file_prefix = str(settings.profile_prefix)
    register_custom_ops(options)
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    return options


def _log_of(source: str | bytes, options: Any, providers: object) -> str:
    """Open a session again, and return the warnings that the runtime logs.

    The runtime writes straight to the process's stderr, so that file descriptor is redirected meanwhile.
    """
    with tempfile.TemporaryFile() as log:
        original_stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        ort.set_default_logger_severity(2)
        try:
            ort.InferenceSession(source, options, providers=providers, enable_fallback=0)
        finally:
            ort.set_default_logger_severity(4)
            os.dup2(original_stderr, 2)
            os.close(original_stderr)
        log.seek(0)
        return log.read().decode(errors="replace").replace("\0", "")


def _missing_library(text: str) -> str | None:
    """Return the shared library that a message from Linux's or Windows's loader names as missing, if any."""
    found = re.search(r'([\w.+-]+): cannot open shared object|depends on "(.+?)" which is missing', text)
    if found is None:
        return None
    return found[1] or found[2]


def _did_not_start(runtime: Runtime, library: str | None) -> QuantkitError:
    """Return the error for a provider that is installed but failed, with the missing library if that is known."""
    if library and (tensorrt := re.search(r"nv(?:infer|onnxparser)\D*(\d+)", library)):
        # pip's newest TensorRT is not the one that the runtime was built for.
        fix = f"it needs {library}, of TensorRT {tensorrt[1]}. Install that version (see docs/targets.md)."
    elif library:
        fix = f"it needs {library}. Install that library, or put its folder on the loader's path."
    else:
        fix = "check its drivers and libraries, and the values of --provider-option."
    return QuantkitError(f"The provider {runtime.name!r} is installed but did not start: {fix}")


def _cause(error: Exception) -> str:
    """Reduce the runtime's message to one sentence, without its error code and its C++ source locations."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", str(error))
    text = re.sub(r"\S+\.(cc|h|cpp):\d+ (.*?\)( const)?( \[.*?\])? )?", "", text)
    return one_line(Exception(text)).rstrip(".") + "."


def _explain_load(error: Exception) -> str:
    """Say why a model did not load, with a remedy for an unknown operator or an opset that is too new."""
    text = str(error)
    unknown = re.search(r"(\S+?)\(-?\d+\) is not a registered function/op|No Op registered for (\S+)", text)
    if unknown:
        return (
            f"uses the operator {unknown[1] or unknown[2]}, which onnxruntime {RUNTIME_VERSION} does not know. "
            "Pass the library that has it with --custom-ops, or export the model with standard operators."
        )
    if re.search(r"Unsupported model IR version|official released onnx opset", text):
        return (
            f"has an opset or IR version that is too new for onnxruntime {RUNTIME_VERSION}. "
            "Run `pip install -U onnxruntime`, or export the model with a lower opset, such as 17."
        )
    return f"does not load in onnxruntime {RUNTIME_VERSION}: {_cause(error)}"
