"""Which execution provider runs a model, and why one is missing."""

import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata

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
CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# The NPU, in place of QNN's reference backend, with the model's first Q and last DQ on it too.
_DEFAULT_OPTIONS = {"qnn": {"backend_type": "htp", "offload_graph_io_quantization": "0"}}
_PACKAGES = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "directml": "onnxruntime-directml",
    "openvino": "onnxruntime-openvino",
}
_PLUGINS = {"qnn": "onnxruntime-qnn", "nvtensorrtrtx": "onnxruntime-ep-nv-tensorrt-rtx"}


def short_name(provider: str) -> str:
    name = provider.lower().removesuffix("executionprovider")
    return "directml" if name == "dml" else name


@dataclass(frozen=True)
class Runtime:
    provider: str = CPU
    options: Mapping[str, str] = field(default_factory=dict)
    threads: int | None = None
    is_plugin: bool = False

    @property
    def name(self) -> str:
        return short_name(self.provider)

    def providers(self) -> list[tuple[str, dict[str, str]]]:
        """In order. What TensorRT leaves should run on the same GPU, and not on the CPU."""
        chain = [(self.provider, dict(self.options))]
        if self.name == "tensorrt":
            chain.append((_CUDA, {key: value for key, value in self.options.items() if key == "device_id"}))
        return chain


@cache
def load_libraries(name: str) -> None:
    """CUDA and cuDNN from pip lie where the system's loader does not look."""
    if name in ("cuda", "tensorrt", "nvtensorrtrtx"):
        # It prints what it does not find, which a session that fails explains better.
        with redirect_stdout(io.StringIO()):
            ort.preload_dlls()


@cache
def _installed_builds() -> list[str]:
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
    """The provider that was asked for, or an error: never a quiet run on the CPU."""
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
        package = _PACKAGES.get(wanted, "a build that has it")
        swap = f"Uninstall {' and '.join(builds) or 'onnxruntime'}, then install {package} (see docs/targets.md)."
        fix = clash or (f"Run `pip install {_PLUGINS[wanted]}`." if wanted in _PLUGINS else swap)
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
    return Runtime(present[wanted], settings, threads, wanted in plugins)
