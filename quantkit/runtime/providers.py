"""Which execution provider runs a model, and why one is missing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.events import warn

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
_PACKAGES = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "directml": "onnxruntime-directml",
    "openvino": "onnxruntime-openvino",
    "qnn": "onnxruntime-qnn",
}


def short_name(provider: str) -> str:
    name = provider.lower().removesuffix("executionprovider")
    return "directml" if name == "dml" else name


@dataclass(frozen=True)
class Runtime:
    provider: str = CPU
    options: Mapping[str, str] = field(default_factory=dict)
    threads: int | None = None

    @property
    def name(self) -> str:
        return short_name(self.provider)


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
    if wanted not in present:
        package = _PACKAGES.get(wanted, "a build that has it")
        fix = (
            clash or f"Uninstall {' and '.join(builds) or 'onnxruntime'}, then install {package} (see docs/targets.md)."
        )
        raise QuantkitError(
            f"The provider {provider!r} is not in this onnxruntime, which has: {', '.join(present)}. {fix}"
        )
    if clash:
        warn(clash)
    return Runtime(present[wanted], {key: str(value) for key, value in (options or {}).items()}, threads)
