"""Quantize ONNX models to int8. Each function is a command, and each keyword one of its flags."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantkit.core.errors import GateError, QuantkitError, UsageError
from quantkit.core.version import VERSION

if TYPE_CHECKING:
    from quantkit.api.command import Result
    from quantkit.api.functions import (
        bench,
        calibrate,
        compare,
        export_table,
        inspect,
        preprocess,
        quantize,
        quantize_dynamic,
        quantize_static,
    )
    from quantkit.api.recording import record

__version__ = VERSION
__all__ = [
    "GateError",
    "QuantkitError",
    "Result",
    "UsageError",
    "bench",
    "calibrate",
    "compare",
    "export_table",
    "inspect",
    "preprocess",
    "quantize",
    "quantize_dynamic",
    "quantize_static",
    "record",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Importing onnx takes a second, which `--help` must not pay.
        if name not in __all__:
            raise AttributeError(f"module 'quantkit' has no attribute {name!r}")
        return getattr(import_module("quantkit.api.recording" if name == "record" else "quantkit.api.functions"), name)

    def __dir__() -> list[str]:
        return __all__
