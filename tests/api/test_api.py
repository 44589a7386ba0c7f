"""The Python API."""

import copy
import json
from importlib.resources import files

import nets
import numpy as np
import oracles
import pytest
from conftest import Reader

import quantkit
from quantkit.cli.program import program


def test_there_is_a_typed_function_for_each_command():
    assert {name.replace("-", "_") for name in program.commands} == {
        name for name in quantkit.__all__ if name.islower()
    }
    assert files("quantkit").joinpath("py.typed").is_file()


def test_functions_work_in_memory_print_nothing_and_change_no_argument(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nets.classifier(opset=11)
    feeds = nets.feeds_for(model)
    model_before, feeds_before = copy.deepcopy((model, feeds))
    calibration = quantkit.calibrate(model, data=feeds)
    static = quantkit.quantize_static(model, data=feeds, effort="high")
    results = [
        calibration,
        static,
        quantkit.preprocess(model),
        quantkit.quantize_dynamic(model),
        quantkit.export_table(calibration.content, format="json"),
        quantkit.compare(model, static.model, data=feeds, layers=True),
        quantkit.bench([model, static.model], runs=2),
        quantkit.inspect(static.model),
    ]
    assert all(json.loads(json.dumps(each.report, allow_nan=False)) == each.report for each in results)
    assert oracles.sqnr(model, static.model, feeds) > 30
    assert model == model_before and all(
        np.array_equal(a["x"], b["x"]) for a, b in zip(feeds, feeds_before, strict=True)
    )
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrap", [iter, Reader])
def test_a_generator_or_a_data_reader_gives_what_a_list_does(wrap):
    model = nets.classifier()
    feeds = nets.feeds_for(model)
    assert quantkit.quantize_static(model, data=wrap(feeds)).model == quantkit.quantize_static(model, data=feeds).model


@pytest.mark.parametrize(
    ("options", "message"),
    [({"presets": "yolo"}, "Nearest: 'preset'"), ({"target": "gpu"}, "tensorrt"), ({"limit": "3"}, "must be a number")],
)
def test_wrong_keywords_are_usage_errors(options, message):
    with pytest.raises(quantkit.UsageError, match=message):
        quantkit.quantize_static(nets.classifier(), random=1, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"per_channel": "false"},
        {"random": 2.5},
        {"random": True},
        {"exclude": [3]},
        {"skip": ["rounding", "all"]},
        {"input_shape": {"x": (1, 3, 0, 16)}},
        {"input_shape": "x=1x3x16x16"},
        {"size": (1, 2, 3)},
        {"mean": "0.5"},
        {"html": 5},
        {"data": ""},
        {"min_agreement": 101},
    ],
)
def test_a_value_of_the_wrong_kind_is_refused_under_its_flag(options):
    with pytest.raises(quantkit.UsageError, match=f"--{next(iter(options)).replace('_', '-')} must be"):
        quantkit.quantize_static(nets.classifier(), **{"random": 1} | options)


def test_numpy_values_and_any_iterable_serve_as_options():
    plain = quantkit.quantize_static(nets.classifier(), random=2, per_channel=False, exclude=["stem"])
    other = quantkit.quantize_static(nets.classifier(), random=np.int64(2), per_channel=np.False_, exclude={"stem"})
    assert plain.model == other.model
