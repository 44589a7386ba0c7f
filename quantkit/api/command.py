"""What every public function shares: checked options, collected messages, and the result."""

import errno
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, cast, get_type_hints

import onnx
import onnx_ir as ir

from quantkit.commands.result import CommandResult
from quantkit.core.errors import GateError, QuantkitError, UsageError, full_temporary_folder, suggestion
from quantkit.core.events import Journal, listening
from quantkit.core.version import SCHEMA
from quantkit.files.ledger import keeping_ledger
from quantkit.graph.save import to_proto
from quantkit.options.catalog import StrPath
from quantkit.options.declaration import declared
from quantkit.report.serialise import to_json
from quantkit.runtime.custom_ops import using_custom_ops

P = ParamSpec("P")


class Result:
    """What a command made. `report` is what its `--json` prints."""

    def __init__(self, report: dict[str, Any], model: ir.Model | None = None, content: bytes | None = None) -> None:
        self.report = report
        #: The bytes of the calibration file or table, from `calibrate` and `export_table`.
        self.content = content
        self._model = model
        self._command_result: CommandResult | None = None

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """The new model, from `preprocess` and the quantize functions."""
        if self._model is None:
            raise QuantkitError(
                "This result has no model: only preprocess and the quantize functions make one, and not on a dry run."
            )
        return to_proto(self._model)


def result_of(made: CommandResult) -> Result:
    result = Result(to_json(made.outcome), made.model, made.content)
    result._command_result = made
    return result


def outcome_of(ending: Result | GateError) -> object:
    """The typed result behind a report, which the command line renders."""
    result = ending._result if isinstance(ending, GateError) else ending
    assert isinstance(result, Result) and result._command_result is not None
    return result._command_result.outcome


@contextmanager
def _with_room() -> Iterator[None]:
    """Outputs report a full disk themselves, so what comes here is about scratch space."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise full_temporary_folder(error) from error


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
            libraries = cast(Sequence[StrPath], kwargs.get("custom_ops", ()))
            with listening(journal), keeping_ledger(), using_custom_ops(libraries), _with_room():
                result = function(*args, **kwargs)
            missed = result._command_result.missed if result._command_result else None
            result.report = (
                {
                    "schema": SCHEMA,
                    "status": "gate_missed" if missed else "ok",
                    "command": function.__name__.replace("_", "-"),
                }
                | result.report
                | ({"error": missed} if missed else {})
                | {"warnings": journal.messages["warning"], "notes": journal.messages["note"]}
            )
            if missed:
                error = GateError(missed, result.report)
                error._result = result
                raise error
            return result

        return run

    return decorate
