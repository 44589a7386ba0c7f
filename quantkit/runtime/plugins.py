"""Find and register the execution providers that come as packages of their own, beside the plain runtime."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any

import onnxruntime as ort

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.events import note

_PACKAGE_PREFIXES = ("onnxruntime_ep_", "onnxruntime_qnn")


@cache
def installed_plugins() -> dict[str, Any]:
    """Import each installed plugin, and return its module under the name of its provider."""
    names = sorted({module.name for module in pkgutil.iter_modules() if module.name.startswith(_PACKAGE_PREFIXES)})
    modules = (importlib.import_module(name) for name in names)
    return {module.get_ep_name(): module for module in modules if hasattr(module, "get_library_path")}


@cache
def plugin_devices(provider: str) -> list[Any]:
    """Register a plugin with the runtime, once, and return the devices that it finds."""
    module = installed_plugins()[provider]
    try:
        ort.register_execution_provider_library(provider, module.get_library_path())
    except Exception as error:  # The runtime's errors have no common type.
        raise QuantkitError(
            f"The plugin {module.__name__} does not load: {one_line(error)} Install what it names, or reinstall it."
        ) from error
    devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]
    if not devices:
        raise QuantkitError(
            f"The plugin {module.__name__} finds no device of its kind here. Check the hardware and its driver."
        )
    return devices


def chosen_device(provider: str, options: Mapping[str, str]) -> tuple[list[Any], dict[str, str]]:
    """Return a list of the one device that the option `device_type` names, or else of the first.

    The other options are returned with it, since plugins refuse `device_type` itself.
    """
    devices = plugin_devices(provider)
    other_options = dict(options)
    wanted = other_options.pop("device_type", None)
    if wanted is None and len(devices) == 1:
        return devices, other_options
    kinds = [device.device.type.name for device in devices]
    if wanted is None:
        note(f"{provider} takes the first of {', '.join(kinds)}. --provider-option device_type=TYPE chooses.")
    elif wanted.upper() not in kinds:
        raise QuantkitError(f"{provider} has no device_type {wanted} here. Choose one of {', '.join(kinds)}.")
    index = kinds.index(wanted.upper()) if wanted else 0
    return [devices[index]], other_options
