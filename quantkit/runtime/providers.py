"""Choose the execution provider that runs a model, and explain how to install one that is missing."""

import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.events import warn
from quantkit.runtime.plugins import installed_plugins, plugin_devices

try:
    import onnxruntime as ort

    ort.set_default_logger_severity(4)
except (ImportError, AttributeError) as error:
    raise QuantkitError(
        f"onnxruntime cannot be imported: {one_line(error)}. Uninstalling one of its builds breaks the others; "
        "run `pip install --force-reinstall onnxruntime` (or the build that you want)."
    ) from error

RUNTIME_VERSION: str = ort.__version__
CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
# These choose the NPU in place of QNN's reference backend, and run the model's first Q and last DQ on it too.
_DEFAULT_OPTIONS = {"qnn": {"backend_type": "htp", "offload_graph_io_quantization": "0"}}
# Each of these providers comes with a build of the runtime, which replaces the plain one.
_PACKAGES = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "directml": "onnxruntime-directml",
    "openvino": "onnxruntime-openvino",
}
# Each of these comes as a plugin, which is installed beside the runtime.
_PLUGINS = {
    "qnn": "onnxruntime-qnn",
    "webgpu": "onnxruntime-ep-webgpu",
    "nvtensorrtrtx": "onnxruntime-ep-nv-tensorrt-rtx",
}


def short_name(provider: str) -> str:
    """Return a provider's name as --provider spells it, such as `cuda` for CUDAExecutionProvider."""
    name = provider.lower().removesuffix("executionprovider")
    return "directml" if name == "dml" else name


@dataclass(frozen=True)
class Runtime:
    """A runtime says where sessions run: on which provider, with which options, and on how many threads."""

    provider: str = CPU
    options: Mapping[str, str] = field(default_factory=dict)
    threads: int | None = None
    is_plugin: bool = False

    @property
    def name(self) -> str:
        return short_name(self.provider)

    def providers(self) -> list[tuple[str, dict[str, str]]]:
        """Return the providers and their options, the preferred one first.

        TensorRT is followed by CUDA, so that the nodes that it leaves run on the same GPU and not on the CPU.
        """
        chain = [(self.provider, dict(self.options))]
        if self.name == "tensorrt":
            chain.append((_CUDA, {key: value for key, value in self.options.items() if key == "device_id"}))
        return chain


@cache
def load_libraries(name: str) -> None:
    """Load the NVIDIA libraries that a provider needs, since pip puts them where the system does not look."""
    if name in ("cuda", "tensorrt", "nvtensorrtrtx"):
        # It prints what it does not find, which a session that fails explains better.
        with redirect_stdout(io.StringIO()):
            ort.preload_dlls()
    if name == "tensorrt" and find_spec("tensorrt_libs"):
        # Importing NVIDIA's package loads the libraries in it. Without it, those of the system are used.
        import_module("tensorrt_libs")


@cache
def _installed_builds() -> list[str]:
    """List the installed builds of the runtime. They all share one import name, so there should be only one."""
    builds = []
    for package in ("onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-openvino"):
        try:
            metadata.distribution(package)
        except metadata.PackageNotFoundError:
            continue
        builds.append(package)
    return builds


def choose_runtime(
    provider: str = "cpu", options: Mapping[str, str] | None = None, threads: int | None = None
) -> Runtime:
    """Return the runtime for the provider that was asked for. A missing one is an error, and never a run on the CPU."""
    builds = _installed_builds()
    clash = ""
    if len(builds) > 1:
        clash = (
            f"{' and '.join(builds)} are installed together and overwrite each other. "
            f"Run `pip uninstall -y {' '.join(builds)}`, then `pip install {builds[-1]}`."
        )
    present = {short_name(name): name for name in ort.get_available_providers()}
    wanted = short_name(provider)
    plugins = {} if wanted == "cpu" else {short_name(name): name for name in installed_plugins()}
    present |= plugins
    if wanted not in present:
        fix = clash or _how_to_install(wanted, builds)
        raise QuantkitError(
            f"The provider {provider!r} is not in this onnxruntime, which has: {', '.join(present)}. {fix}"
        )
    if clash:
        warn(clash)
    if wanted in plugins:
        plugin_devices(plugins[wanted])
    settings = _DEFAULT_OPTIONS.get(wanted, {}) | {key: str(value) for key, value in (options or {}).items()}
    if "backend_path" in settings:
        settings.pop("backend_type", None)
    return Runtime(present[wanted], settings, threads, is_plugin=wanted in plugins)


def _how_to_install(name: str, builds: list[str]) -> str:
    """Return a sentence that says how to get a provider, given the builds that are installed."""
    if name in _PLUGINS:
        return f"Run `pip install {_PLUGINS[name]}`."
    package = _PACKAGES.get(name, "a build that has it")
    return f"Uninstall {' and '.join(builds) or 'onnxruntime'}, then install {package} (see docs/targets.md)."
