"""Every public function checks its options, collects messages and returns its result in the same way."""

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
    """A result holds what a command made. `report` is what its `--json` prints."""

    def __init__(self, report: dict[str, Any], model: ir.Model | None = None, content: bytes | None = None) -> None:
        self.report = report
        #: `calibrate` and `export_table` put the bytes of the calibration file or table here.
        self.content = content
        self._model = model
        self._command_result: CommandResult | None = None

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """Return the new model that `preprocess` or a quantize function made."""
        if self._model is None:
            raise QuantkitError(
                "This result has no model: only preprocess and the quantize functions make one, and not on a dry run."
            )
        return to_proto(self._model)


def result_of(made: CommandResult) -> Result:
    """Wrap a command's typed result as the public one, whose report is plain JSON values."""
    result = Result(to_json(made.outcome), made.model, made.content)
    result._command_result = made
    return result


def outcome_of(ending: Result | GateError) -> object:
    """Return the typed result behind a report, which the command line renders."""
    result = ending._result if isinstance(ending, GateError) else ending
    assert isinstance(result, Result) and result._command_result is not None
    return result._command_result.outcome


@contextmanager
def _reporting_full_disk() -> Iterator[None]:
    """Blame a full disk on the temporary folder. Outputs report their own errors, so those never come here."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise full_temporary_folder(error) from error


def command(option_types: type) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """Make a decorator that checks a function's options, completes its report, and raises if a gate is missed."""

    def decorate(function: Callable[P, Result]) -> Callable[P, Result]:
        known_options = declared(option_types)
        positional = set(get_type_hints(function)) - {"options", "return"}

        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> Result:
            for key in [key for key in kwargs if key not in positional]:
                if key not in known_options:
                    raise UsageError(f"{function.__name__}() has no option {key!r}. {suggestion(key, known_options)}")
                if kwargs[key] is None:
                    del kwargs[key]
                else:
                    kwargs[key] = known_options[key].checked(key, kwargs[key])
            journal = Journal()
            libraries = cast(Sequence[StrPath], kwargs.get("custom_ops", ()))
            with listening(journal), keeping_ledger(), using_custom_ops(libraries), _reporting_full_disk():
                result = function(*args, **kwargs)
            missed = result._command_result.missed if result._command_result else None
            result.report = _full_report(function.__name__, result.report, missed, journal)
            if missed:
                error = GateError(missed, result.report)
                error._result = result
                raise error
            return result

        return run

    return decorate


def _full_report(function_name: str, findings: dict[str, Any], missed: str | None, journal: Journal) -> dict[str, Any]:
    """Surround a command's own findings with the fields that every report has."""
    report = {
        "schema": SCHEMA,
        "status": "gate_missed" if missed else "ok",
        "command": function_name.replace("_", "-"),
        **findings,
    }
    if missed:
        report["error"] = missed
    report["warnings"] = journal.messages["warning"]
    report["notes"] = journal.messages["note"]
    return report
