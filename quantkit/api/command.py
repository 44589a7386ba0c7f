"""What every public function shares: checked options, collected messages, and the result."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, get_type_hints

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.core.declaration import declared
from quantkit.core.errors import GateError, QuantkitError, UsageError, suggestion
from quantkit.core.events import Journal, listening
from quantkit.core.types import Report
from quantkit.core.version import SCHEMA
from quantkit.graph.save import to_proto

P = ParamSpec("P")


class Result:
    """What a command made. `report` is what its `--json` prints."""

    def __init__(self, report: Report, model: ir.Model | None = None, content: bytes | None = None) -> None:
        self.report = report
        #: The bytes of the calibration file or table, from `calibrate` and `export_table`.
        self.content = content
        self._model = model

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """The new model, from `preprocess` and the quantize functions."""
        if self._model is None:
            raise QuantkitError(
                "This result has no model: only preprocess and the quantize functions make one, and not on a dry run."
            )
        return to_proto(self._model)


def command(option_types: type) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    def decorate(function: Callable[P, Result]) -> Callable[P, Result]:
        hints = declared(option_types)
        positional = set(get_type_hints(function)) - {"options", "return"}

        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> Result:
            for key in [key for key in kwargs if key not in positional]:
                if key not in hints:
                    raise UsageError(f"{function.__name__}() has no option {key!r}. {suggestion(key, hints)}")
                if kwargs[key] is None:
                    del kwargs[key]
                else:
                    kwargs[key] = hints[key].checked(key, kwargs[key])
            journal = Journal()

            def completed(report: Report, status: str) -> Report:
                head = {"schema": SCHEMA, "status": status, "command": function.__name__.replace("_", "-")}
                messages = {"warnings": journal.messages["warning"], "notes": journal.messages["note"]}
                plain: Report = _plain(head | report | messages)
                return plain

            try:
                with listening(journal):
                    result = function(*args, **kwargs)
            except GateError as error:
                error.report = completed(error.report | {"error": str(error)}, "gate_missed")
                raise
            result.report = completed(result.report, "ok")
            return result

        return run

    return decorate


def _plain(value: Any) -> Any:
    """Only what strict JSON holds: no numpy value, and no NaN."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
