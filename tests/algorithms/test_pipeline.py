"""One list decides which algorithms run, and each of them says why it cannot act."""

import sys
from dataclasses import replace
from typing import get_args

import decoders
import nets
import pytest

from quantkit.algorithms.activation_ranges import RangeSearch
from quantkit.algorithms.bias_correction import BiasCorrection
from quantkit.algorithms.equalization.algorithm import Equalization
from quantkit.algorithms.fusion import Fusion
from quantkit.algorithms.mixed_precision.algorithm import MixedBits, PrecisionRepair, PrecisionRescue
from quantkit.algorithms.per_token.algorithm import TokenScales
from quantkit.algorithms.smoothquant.algorithm import FeatureStandardisation, SmoothQuant, TableStandardisation
from quantkit.algorithms.steady_inputs import SteadyInputs
from quantkit.algorithms.weight_rounding import CarefulRounding, GptqRounding, PairLimit
from quantkit.backend.plan.scheme import choose_scheme
from quantkit.cli.terminal import Terminal
from quantkit.commands.config import resolve
from quantkit.core.events import Journal, listening
from quantkit.options.catalog import Step
from quantkit.pipeline.algorithms import ALGORITHMS, builder_for, scheme_without, why_none_acts
from quantkit.pipeline.calibration import DrawSamples
from quantkit.pipeline.protocol import NOT_CALIBRATED, RunAlgorithm
from quantkit.pipeline.run import run_after_calibration, run_up_to_calibration

CNN = nets.classifier()
ENCODER = nets.encoder()
IMAGES = {"data": nets.feeds_for(CNN)}
TOKENS = {"data": nets.token_feeds()}
# Each run is a model, the kind of its scheme, and options.
RUNS = {
    "static": (CNN, "qdq", IMAGES),
    "percentile": (CNN, "qdq", IMAGES | {"method": "percentile"}),
    "7 bits": (CNN, "qdq", IMAGES | {"reduce_range": True}),
    "arm": (CNN, "qdq", IMAGES | {"target": "arm"}),
    "dynamic": (ENCODER, "dynamic", {}),
    "dynamic with data": (ENCODER, "dynamic", TOKENS),
    "high effort": (ENCODER, "dynamic", TOKENS | {"effort": "high"}),
    "4 bits": (ENCODER, "weight-only", {"weight_type": "int4"}),
}
# These always run, or run because an option asks for them, so --skip does not offer them.
NOT_SKIPPABLE = {
    *("plan", "draw-samples", "steady-inputs", "calibrate", "lower", "activation-ranges", "input-scales"),
    *("trained-weights", "reconstruct", "mixed-bits", "float16-peaks", "search"),
}


def state_of(model, kind, options):
    return resolve(model, None, choose_scheme(kind, options), options).initial


def test_skip_offers_the_names_in_the_list():
    assert {algorithm.name for algorithm in ALGORITHMS} - NOT_SKIPPABLE == set(get_args(Step))


@pytest.mark.parametrize(
    ("algorithm", "idle_in", "reason", "acts_in"),
    [
        (Fusion(), "static", "would fuse no attention", "dynamic"),
        (TableStandardisation(), "dynamic", NOT_CALIBRATED, "static"),
        (FeatureStandardisation(), "dynamic", NOT_CALIBRATED, "static"),
        (Equalization(), "dynamic with data", NOT_CALIBRATED, "static"),
        (SmoothQuant(), "dynamic", NOT_CALIBRATED, "dynamic with data"),
        (RangeSearch(), "dynamic", NOT_CALIBRATED, "static"),
        (RangeSearch(), "percentile", "--method chooses", "static"),
        (PairLimit(), "7 bits", "not limited in pairs", "static"),
        (PairLimit(), "arm", "not limited in pairs", "dynamic"),
        (TokenScales(), "static", "no layer reads tokens", "dynamic"),
        (TokenScales(), "4 bits", "no scale for each token", "dynamic"),
        (CarefulRounding(), "4 bits", "only on real samples", "static"),
        (GptqRounding(), "dynamic", "real samples of its input", "dynamic with data"),
        (BiasCorrection(), "dynamic with data", NOT_CALIBRATED, "static"),
        (BiasCorrection(), "dynamic", NOT_CALIBRATED, "high effort"),
        (MixedBits(), "dynamic", "fewer than 8 bits", "4 bits"),
        (PrecisionRepair(), "dynamic with data", NOT_CALIBRATED, "static"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_an_algorithm_says_why_it_cannot_act(algorithm, idle_in, reason, acts_in):
    assert reason in algorithm.why_not(state_of(*RUNS[idle_in]))
    assert algorithm.why_not(state_of(*RUNS[acts_in])) is None


def test_steady_inputs_are_looked_for_only_in_the_users_arrays():
    given = DrawSamples().apply(state_of(*RUNS["static"]))
    random = DrawSamples().apply(state_of(CNN, "qdq", {"random": 2}))
    assert SteadyInputs().why_not(given) is None
    assert "not arrays" in SteadyInputs().why_not(random)


def test_a_name_is_idle_only_if_all_its_algorithms_are(tmp_path):
    decoders.save_language_model(tmp_path / "lm")
    generating = state_of(tmp_path / "lm", "dynamic", {})
    assert "generated text" in PrecisionRescue().why_not(generating)
    assert why_none_acts("repair", generating) == NOT_CALIBRATED
    # Here there is nothing to repair, but a rescue may still be needed.
    assert why_none_acts("repair", state_of(*RUNS["dynamic"])) is None


def test_skipping_an_idle_algorithm_warns_with_its_reason():
    journal = Journal()
    with listening(journal):
        state_of(ENCODER, "dynamic", {"skip": ["equalize", "token-scales"]})
    assert journal.messages["warning"] == [f"--skip equalize has no effect: {NOT_CALIBRATED}."]


@pytest.mark.parametrize("name", get_args(Step))
def test_skipping_changes_the_scheme_or_the_builder_or_leaves_a_step_out(name):
    scheme = choose_scheme("qdq", {})
    is_run_step = any(isinstance(algorithm, RunAlgorithm) for algorithm in ALGORITHMS if algorithm.name == name)
    assert builder_for(scheme) == builder_for(scheme)
    assert is_run_step or scheme_without(scheme, [name]) != scheme or builder_for(scheme, [name]) != builder_for(scheme)


def test_high_effort_that_cannot_act_warns_with_its_reason():
    journal = Journal()
    with listening(journal):
        state = state_of(CNN, "qdq", {"data": IMAGES["data"][:1], "effort": "high"})
        report = run_after_calibration(run_up_to_calibration(state)).report()
    warning = "--effort high has no effect: it needs at least two samples, one of them to check on."
    assert warning in journal.messages["warning"]
    assert (report.effort, report.high_effort) == ("high", None)


@pytest.mark.parametrize("on_a_terminal", [False, True])
def test_a_step_is_shown_beside_its_finer_bar(on_a_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_a_terminal)
    monkeypatch.setenv("TERM", "xterm")
    with listening(Terminal(quiet=False, verbose=False)):
        run_up_to_calibration(state_of(*RUNS["dynamic"]))
    shown = capsys.readouterr().err
    assert shown.index(Fusion.label) < shown.index("Fusing")
    # On a terminal, the step comes back once the finer bar has ended.
    assert (shown.rindex(Fusion.label) > shown.rindex("Fusing")) == on_a_terminal


def test_one_calibration_serves_several_runs():
    calibrated = run_up_to_calibration(state_of(*RUNS["static"]))
    without = replace(calibrated, builder=builder_for(calibrated.scheme, ["bias-correction"]))
    first, second, third = (run_after_calibration(state).report() for state in (calibrated, without, calibrated))
    assert first == third
    assert first.steps["bias-correction"] > second.steps["bias-correction"] == 0
