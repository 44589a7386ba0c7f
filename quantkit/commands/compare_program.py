"""`quantkit compare ... -- COMMAND` runs the user's own program with the float models and with the quantized ones."""

import os
from collections.abc import Sequence
from dataclasses import replace

from quantkit.commands.launch import NO_SESSION, hooked_python_path, require_no_hooks
from quantkit.commands.program_models import label_of, paired_models
from quantkit.commands.program_runs import Program, ProgramRun
from quantkit.commands.result import CommandResult
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import warn, working_on
from quantkit.evaluate.gates import warn_of_a_share_as_percent
from quantkit.evaluate.printed import likeness_of
from quantkit.files.atomic import scratch_folder
from quantkit.graph.load import ModelSource
from quantkit.options.catalog import CompareOptions, StrPath
from quantkit.options.declaration import flag_of, warn_of_no_effect
from quantkit.recorder.swap import KnownModel
from quantkit.report.figures import counted
from quantkit.report.programs import ComparedProgram, Likeness, ModelTime
from quantkit.report.verdict import Gate, GateName, Sides
from quantkit.report.wording import gate_failures

_GATES = ("min_agreement", "min_speedup")
# A warning is too little for these, since a script would rely on the gate or on the file.
_REFUSED = ("min_sqnr", "max_kl", "max_drop", "html")
# A model is called slower only below this speed-up, and if it lost more seconds than a busy machine may cost it.
_SLOWER = 0.95
_LEAST_LOST_SECONDS = 0.05


def compare_program(
    float_model: ModelSource, quantized_model: ModelSource, command: Sequence[StrPath], options: CompareOptions
) -> CommandResult:
    """Run the program on each side in turns, compare what it prints and how long it takes, and apply the gates."""
    words = _checked_command(command)
    _check_options(options)
    require_no_hooks()
    models = paired_models(float_model, quantized_model)
    labels = Sides(label_of(float_model), label_of(quantized_model))
    with hooked_python_path() as python_path, scratch_folder() as scratch:
        # A gate on speed should not rest on a single run.
        turns = 2 if "min_speedup" in options else 1
        runs = _run_in_turns(Program(words, python_path, scratch), models, labels, turns)

    # The last float run is the reference, since the first may print what it downloads or sets up.
    reference = runs.float[-1].output
    output = _least_alike(reference, runs.quantized)
    float_output = _least_alike(reference, runs.float[:-1])
    is_repeatable = float_output.identical or float_output.agreement_percent == 100
    doubt = _why_output_says_little(output, is_repeatable)
    if doubt:
        warn(f"The output says little of the models, because {doubt}. {_what_to_print(is_repeatable)}")

    run_seconds: Sides[Sequence[float]] = Sides(
        [run.seconds for run in runs.float], [run.seconds for run in runs.quantized]
    )
    # The first float run fills every cache. Taking the fastest keeps it from flattering the speed-up.
    seconds = Sides(min(run_seconds.float), min(run_seconds.quantized))
    speedup = seconds.float / seconds.quantized
    times = _model_times(runs, models)
    _warn_of_slower_models(times)

    gates = _held_to_gates(options, output, doubt, speedup)
    failures = gate_failures(gates)
    result = ComparedProgram(
        model=labels.float,
        quantized_model=labels.quantized,
        program=words,
        output=output,
        float_output=float_output,
        repeatable=is_repeatable,
        run_seconds=run_seconds,
        seconds=seconds,
        speedup=speedup,
        models=times,
        gates=gates,
        failures=failures,
    )
    return CommandResult(result, missed=f"{'; '.join(failures)}." if failures else None)


def _checked_command(command: Sequence[StrPath]) -> list[str]:
    is_list = isinstance(command, Sequence) and not isinstance(command, str)
    if not (is_list and command and all(isinstance(word, str | os.PathLike) for word in command)):
        raise UsageError(f"command must be a list of words, such as ['python', 'app.py'], not {command!r:.80}.")
    return [os.fspath(word) for word in command]


def _check_options(options: CompareOptions) -> None:
    """Refuse or warn of each option that acts only where quantkit runs the models itself."""
    refused = [flag_of(key) for key in _REFUSED if key in options]
    if refused:
        raise UsageError(
            f"{', '.join(refused)} cannot be used with a command, of which only the output and the time are seen. "
            "Use --min-agreement and --min-speedup, or `quantkit record` the program and compare on that as --data."
        )
    idle = [key for key, value in options.items() if key not in _GATES and value is not False]
    warn_of_no_effect(idle, "the program feeds and runs the models itself")
    if "min_agreement" in options:
        warn_of_a_share_as_percent(options["min_agreement"])


def _run_in_turns(
    program: Program, models: Sequence[KnownModel], labels: Sides[str], turns: int
) -> Sides[list[ProgramRun]]:
    """Run the program as it is, and then swapped and as it is for each turn.

    A float run thus comes last, so the files that the program writes are left as the float models make them.
    """
    unchanged = [model._replace(replacement=None) for model in models]
    total = 1 + 2 * turns
    with working_on(f"Running the program as it is (1 of {total})"):
        first = program.run(unchanged)
    if first.exit_code:
        raise QuantkitError(f"The program fails as it is, with no model swapped. {first.failure}")
    _require_float_calls(first, models, labels)
    runs: Sides[list[ProgramRun]] = Sides([first], [])
    for turn in range(1, turns + 1):
        with working_on(f"Running the program with the quantized models ({2 * turn} of {total})"):
            swapped = program.run(models)
        # Even if that failed, only another float run can tell whether the models are to blame.
        with working_on(f"Running the program as it is ({2 * turn + 1} of {total})"):
            again = program.run(unchanged)
        _require_repeatable_run(again, models, labels)
        _require_swapped_run(swapped, again, models, labels)
        runs.quantized.append(swapped)
        runs.float.append(again)
    return runs


def _swappable_calls(run: ProgramRun, models: Sequence[KnownModel]) -> float:
    return sum(run.tally_of(model.name).calls for model in models if model.replacement)


def _require_float_calls(run: ProgramRun, models: Sequence[KnownModel], labels: Sides[str]) -> None:
    """Refuse a program that runs no model which could be swapped, and say what it did instead."""
    opened = [model for model in models if run.tally_of(model.name).sessions]
    unpaired = ", ".join(model.name for model in opened if not model.replacement)
    if _swappable_calls(run, models):
        if unpaired:
            warn(f"{labels.quantized} lacks {unpaired}, which the program opens, so every run has that in float.")
    elif any(model.replacement for model in opened):
        raise QuantkitError(f"The program opened {labels.float}, but never ran it. Give it some input to work on.")
    elif opened:
        raise QuantkitError(f"{labels.quantized} lacks {unpaired}, which the program opens. Quantize that too.")
    elif any(model.name in run.tallies for model in models):
        raise QuantkitError(f"The program could not load {labels.float}, and went on. --verbose shows its stderr.")
    elif run.tallies:
        raise QuantkitError(
            f"The program never opened {labels.float}. It opened {', '.join(sorted(run.tallies))}. "
            "Models are told by their content, so give as FLOAT the very file or folder that it uses."
        )
    else:
        raise QuantkitError(f"{NO_SESSION} So it never opened {labels.float}. Compare on --data instead.")


def _require_repeatable_run(again: ProgramRun, models: Sequence[KnownModel], labels: Sides[str]) -> None:
    """Refuse a program whose later float run does not do the work of its first."""
    if again.exit_code:
        raise QuantkitError(
            "The program succeeds once, and fails when it is run again with no model swapped. Make sure that what one "
            f"run leaves behind does not stop the next. {again.failure}"
        )
    if not _swappable_calls(again, models):
        raise QuantkitError(
            f"The program ran {labels.float} only the first time, so it may keep a cache of results or of the model. "
            "Switch that off."
        )


def _require_swapped_run(
    swapped: ProgramRun, unchanged: ProgramRun, models: Sequence[KnownModel], labels: Sides[str]
) -> None:
    """Refuse a quantized run that failed, or that did without the quantized models, where a float run went well."""
    lead = f"The program fails only with {labels.quantized} in the place of {labels.float}."
    if swapped.exit_code:
        raise QuantkitError(f"{lead} {swapped.failure}")
    for model in models:
        if model.replacement and swapped.tally_of(model.name).failures > unchanged.tally_of(model.name).failures:
            raise QuantkitError(
                f"{lead} The runtime raised an error for {model.replacement}, which the program caught. "
                "--verbose shows its stderr."
            )
    if not _swappable_calls(swapped, models):
        raise QuantkitError(f"{lead} It exited with 0, but ran no quantized model. --verbose shows its stderr.")


def _least_alike(reference: str, runs: Sequence[ProgramRun]) -> Likeness:
    """Compare the runs' outputs with the reference, and return the likeness of the one that is furthest from it."""
    likenesses = [likeness_of(reference, output) for output in dict.fromkeys(run.output for run in runs)]
    return min(likenesses, key=lambda likeness: (likeness.agreement_percent or 0, likeness.identical))


def _why_output_says_little(output: Likeness, is_repeatable: bool) -> str | None:
    if not is_repeatable:
        return "the program does not agree with itself on two float runs"
    if output.agreement_percent is None:
        return "the program prints no words"
    return None


def _what_to_print(is_repeatable: bool) -> str:
    if is_repeatable:
        return "Let it print its answers to the standard output, as text."
    return "Fix its seed, and print times and progress to stderr."


def _held_to_gates(options: CompareOptions, output: Likeness, doubt: str | None, speedup: float) -> list[Gate]:
    gates = []
    if "min_agreement" in options:
        gate = Gate.held(GateName.MIN_AGREEMENT, options["min_agreement"], output.agreement_percent)
        # A program's own noise only lowers the agreement. A pass thus stands, and a miss is no model's fault.
        gates.append(replace(gate, value=None, cause=doubt) if doubt and not gate.passed else gate)
    if "min_speedup" in options:
        gates.append(Gate.held(GateName.MIN_SPEEDUP, options["min_speedup"], speedup))
    return gates


def _model_times(runs: Sides[list[ProgramRun]], models: Sequence[KnownModel]) -> list[ModelTime]:
    """Give each model that the program opened its fastest run on each side. The costliest model comes first."""
    swapped_names = {model.name for model in models if model.replacement}
    # What only the first run opened was part of setting up.
    names = {name for run in (*runs.float[1:], *runs.quantized) for name in run.tallies}
    times = []
    for name in sorted(names):
        float_tallies = [run.tally_of(name) for run in runs.float]
        quantized_tallies = [run.tally_of(name) for run in runs.quantized]
        before = min(float_tallies, key=lambda tally: (not tally.calls, tally.seconds))
        after = min(quantized_tallies, key=lambda tally: (not tally.calls, tally.seconds))
        speedup = None
        if name in swapped_names and before.calls and after.seconds:
            speedup = (before.seconds / before.calls) / (after.seconds / after.calls)
        calls = Sides(int(before.calls), int(after.calls))
        seconds = Sides(before.seconds, after.seconds)
        load_seconds = Sides(before.load_seconds, after.load_seconds)
        times.append(ModelTime(name, name in swapped_names, calls, seconds, load_seconds, speedup))
    return sorted(times, key=lambda time: -time.seconds.float)


def _warn_of_slower_models(times: Sequence[ModelTime]) -> None:
    for time in times:
        if time.speedup is None or time.speedup >= _SLOWER:
            continue
        lost_seconds = time.seconds.quantized * (1 - time.speedup)
        if lost_seconds > _LEAST_LOST_SECONDS:
            warn(
                f"{time.name} was slower when quantized: {time.speedup:.2f} times its speed in float, over "
                f"{counted(time.calls.quantized, 'call')}. `quantkit bench` times it more closely."
            )
