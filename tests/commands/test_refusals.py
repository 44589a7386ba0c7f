"""Options that contradict each other, and tables that would give wrong ranges, are refused with their cause."""

import nets
import onnx
import pytest

import quantkit
from quantkit.calibration.tables.formats import read_table, write_table
from quantkit.calibration.tables.table import Table


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"calibration": "a.calib"}, "both give the ranges"),
        ({"eval_data": "samples.npy", "eval_reader": "a.py:b"}, "both give the samples"),
        ({"loader": "genai", "skip": ["fuse"]}, "needs fused attention"),
        ({"plan": "plan.json", "search": True, "min_sqnr": 3}, "cannot be combined"),
        ({"search": True}, "Add --min-sqnr"),
        ({"max_float": 5}, "Add --min-sqnr"),
        ({"quant_format": "qoperator", "activation_type": "uint16"}, "8-bit activations only"),
    ],
)
def test_contradicting_options(project, monkeypatch, options, cause):
    monkeypatch.chdir(project)
    quantkit.calibrate("model.onnx", output="a.calib", random=1)
    with pytest.raises(quantkit.QuantkitError, match=cause):
        quantkit.quantize_static("model.onnx", "out.onnx", data="samples.npy", **options)
    assert not (project / "out.onnx").exists()


@pytest.mark.parametrize("name", ["trt", "ort-text"])
def test_a_table_of_lines_takes_no_name_with_a_line_break(name):
    with pytest.raises(quantkit.QuantkitError, match="line break"):
        write_table(Table({"a\nb": (-1.0, 1.0)}), name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{"x": [2, 1]}', "is not a range"), (b"x 2\ny two\n", "is damaged"), (b"\n\n", "is damaged")],
)
def test_a_damaged_table(tmp_path, content, cause):
    (tmp_path / "table").write_bytes(content)
    with pytest.raises(quantkit.QuantkitError, match=cause):
        read_table(tmp_path / "table")


def test_a_float_model_has_no_ranges_to_take(tmp_path):
    onnx.save(nets.classifier(), tmp_path / "model.onnx")
    with pytest.raises(quantkit.QuantkitError, match="no QuantizeLinear"):
        read_table(tmp_path / "model.onnx")
