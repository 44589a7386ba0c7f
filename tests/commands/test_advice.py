"""The commands say why they chose a scheme, and advise only what would work."""

import nets
import pytest

import quantkit
from quantkit.core.errors import GateError

MODEL = nets.classifier()
FEEDS = nets.feeds_for(MODEL, 6)


def remedy(quantize, model=MODEL, **options):
    with pytest.raises(GateError) as missed:
        quantize(model, min_sqnr=150, eval_data=nets.feeds_for(model, 2, seed=1), **options)
    return missed.value.report["remedy"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"data": FEEDS}, "--effort high, or --search"),
        ({"data": FEEDS, "method": "minmax"}, "--method auto, --effort high, or --search"),
        ({"data": FEEDS, "percentile": 99.0}, "--method auto with no --percentile, --effort high, or --search"),
        ({"data": FEEDS, "skip": ["range-search"]}, "--effort high, or --search"),
        ({"data": FEEDS, "per_channel": False}, "--effort high, --per-channel, or --search"),
        ({"data": FEEDS[:1]}, "--search"),
        ({"random": 2}, "--data with samples like those of real use, or --search"),
    ],
)
def test_a_missed_gate_names_the_options_that_could_act(options, expected):
    assert remedy(quantkit.quantize_static, **options) == f"Try {expected}"


def test_a_stored_calibration_or_a_plan_rules_options_out(tmp_path):
    quantkit.calibrate(MODEL, tmp_path / "m.calib", data=FEEDS)
    assert remedy(quantkit.quantize_static, calibration=tmp_path / "m.calib") == "Try --search"
    plan = tmp_path / "plan.json"
    quantkit.quantize_static(MODEL, data=FEEDS, save_plan=plan)
    assert remedy(quantkit.quantize_static, data=FEEDS, plan=plan) == "Try --search in place of --plan"


def test_samples_and_effort_are_not_advised_where_no_layer_is_fitted():
    net = nets.Net()
    model = net.model(net.conv(net.input("x", [1, 3, 16, 16]), 3, 16))
    assert remedy(quantkit.quantize_dynamic, model) == "Try --search"
    assert remedy(quantkit.quantize_dynamic, model, data=FEEDS) == "Try --search"


@pytest.mark.parametrize(("block_size", "is_advised"), [(16, False), (32, True)])
def test_a_smaller_block_is_advised_only_if_there_is_one(block_size, is_advised):
    said = remedy(quantkit.quantize_dynamic, weight_only=True, weight_type="int4", block_size=block_size)
    assert ("--block-size" in said) == is_advised and "--weight-type int8" in said


@pytest.mark.parametrize(
    ("command", "options", "first"),
    [
        ("quantize-static", {"method": "minmax"}, ["--method", "auto"]),
        ("quantize-static", {}, ["--effort", "high"]),
        ("quantize-dynamic", {"weight_only": True}, ["--effort", "high"]),
    ],
)
def test_compare_advises_flags_of_the_command_that_made_the_model(command, options, first):
    quantized = getattr(quantkit, command.replace("-", "_"))(MODEL, data=FEEDS, **options).model
    advice = quantkit.compare(MODEL, quantized, data=FEEDS, layers=True).report["advice"]
    assert advice[0]["flags"] == first and {step["command"] for step in advice} == {command}


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (nets.encoder, {}, "are scaled at run time, because"),
        (nets.encoder, {"activation_type": "uint8"}, "calibrated ranges because of --activation-type."),
        (nets.encoder, {"skip": ["token-scales"]}, "calibrated ranges because of --skip token-scales."),
        (nets.encoder, {"activation_type": "uint8", "target": "openvino"}, None),
        (nets.classifier, {"activation_type": "uint8"}, None),
    ],
)
def test_a_note_says_what_decided_between_calibrated_and_run_time_scales(make, options, words):
    notes = quantkit.quantize_static(make(), dry_run=True, **options).report["notes"]
    assert [words in note for note in notes] == ([True] if words else [])
