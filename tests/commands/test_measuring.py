"""compare, bench and inspect."""

import shutil
from pathlib import Path

import nets
import numpy as np
import onnx
import oracles
import pytest
from conftest import Reader
from nets import passing_on
from PIL import Image

import quantkit
from quantkit.evaluate.tasks.boxes import AveragePrecision, Boxes
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Session


def stock_quantized(project, **options):
    from onnxruntime import quantization

    feeds = [{"x": row[None]} for row in np.load(project / "samples.npy")]
    quantkit.preprocess(project / "model.onnx", project / "folded.onnx")
    quantization.quantize_static(
        project / "folded.onnx",
        project / "stock.onnx",
        Reader(feeds),
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
        **options,
    )
    return feeds


def test_figures_for_another_tools_model_match_a_naive_computation(cli, project):
    feeds = stock_quantized(project)
    report = cli("compare model.onnx stock.onnx --data samples.npy --task classify --layers --json").json
    a, b = (oracles.run(name, feeds) for name in ("model.onnx", "stock.onnx"))
    assert report["check"]["sqnr_db"] == pytest.approx(oracles.decibels(a, b), abs=0.01)
    assert report["check"]["outputs"][0]["cosine"] == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    assert report["check"]["agreement"]["percent"] == 100 * np.mean(
        a.reshape(-1, 10).argmax(1) == b.reshape(-1, 10).argmax(1)
    )
    assert len(report["layers"]) == 5 and all(layer["own_db"] > 20 for layer in report["layers"])
    cli("compare model.onnx stock.onnx --data samples.npy --min-sqnr 150", code=3)


@pytest.mark.parametrize("quant_format", ["qdq", "qoperator"])
def test_layers_points_at_the_layer_that_does_the_harm(quant_format):
    model = nets.uneven_depthwise()
    feeds = nets.feeds_for(model, 16)
    plain, equalised = (
        quantkit.compare(
            model,
            quantkit.quantize_static(model, data=feeds, skip=skip, quant_format=quant_format).model,
            data=feeds,
            layers=True,
        ).report
        for skip in (["equalize", "repair"], [])
    )
    assert [layer["accumulated_db"] < 20 for layer in plain["layers"]] == [False, True, True]
    assert any(step["flags"][:1] == ["--search"] for step in plain["advice"])
    assert min(min(layer["own_db"], layer["accumulated_db"]) for layer in equalised["layers"]) > 28


def detections(layout):
    """Twenty places, of which three hold an object."""
    rows = np.zeros((20, 8), "f")
    rows[:, :4] = [[30 * index + 20, 50, 20, 20] for index in range(20)]
    rows[:3, 4], rows[[0, 1, 2], [5, 6, 6]] = 1, [0.9, 0.8, 0.7]
    if layout == "end-to-end":
        return np.c_[rows[:, :2] - 10, rows[:, :2] + 10, rows[:, 5:].max(1), rows[:, 5:].argmax(1)][None].astype("f")
    return rows[None] if layout == "yolov5" else np.delete(rows, 4, 1).T[None]


@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "end-to-end"])
def test_detection_agreement(layout):
    output = detections(layout)
    shift = np.zeros_like(output)
    (shift[0].T if layout == "yolov8" else shift[0])[0, [0, 2] if layout == "end-to-end" else 0] = 3
    moved = passing_on(output.shape, lambda net, x: net.Add(x, shift))
    agreement = quantkit.compare(passing_on(output.shape), moved, data=[{"x": output}]).report["check"]["agreement"]
    # One of two classes overlaps by 17/23, which passes five of the ten thresholds.
    assert (agreement["layout"], agreement["percent"]) == (layout, pytest.approx(75))


def test_a_detector_whose_scores_are_zero_is_ruined_despite_its_sqnr():
    output = detections("yolov5")
    blind = passing_on(output.shape, lambda net, x: net.Mul(x, [1.0] * 4 + [0.0] * 4))
    report = quantkit.compare(passing_on(output.shape), blind, data=[{"x": output}] * 4).report
    assert report["check"]["sqnr_db"] > 30 and "finds 0 objects" in report["ruined"][1]
    assert "along axis 2" in report["ruined"][0]


def test_average_precision_by_hand():
    def boxes(*lefts):
        return Boxes(
            np.array([[x, 0, x + 10, 10] for x in lefts], float),
            np.zeros(len(lefts), int),
            np.linspace(0.9, 0.5, len(lefts)),
        )

    # A hit, a duplicate and a hit: precision 1 up to half the recall, then two thirds.
    precision = AveragePrecision()
    precision.add(boxes(0, 0, 50), boxes(0, 50))
    assert precision.percent() == pytest.approx(100 * (51 + 50 * 2 / 3) / 101)


@pytest.fixture
def colours(tmp_path):
    """A model that names an image's strongest colour, and four images of which it gets three right."""
    onnx.save(passing_on([1, 3, 4, 4], lambda net, x: net.ReduceMean(x, axes=[2, 3], keepdims=0)), tmp_path / "m.onnx")
    for name, colour in (("0/a", "red"), ("1/b", "lime"), ("2/c", "blue"), ("2/d", "red")):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), colour).save(tmp_path / "images" / f"{name}.png")
    return "compare m.onnx m.onnx --data images --scale 1"


@pytest.mark.parametrize(
    "table",
    [
        None,
        b"file,label\n0/a.png,0\n1/b.png,1\n2/c.png,2\n2/d.png,2\n",
        b"a.png 0\nb.png 1\nc.png 2\nd.png 2.000e+00",
        b"\xef\xbb\xbfsep=;\r\nMy labels;;\r\nRow;Class;Image\r\n"
        b'1;0,0;"0\\a.png"\r\n2;1,0;b.png\r\n;;\r\n3;2,0;c\r\n4;2,0;d.png\r\n',
        "a.png\t0\r\nb.png\t1\r\nc.png\t2\r\nd.png\t2\r\n".encode("utf-16"),
    ],
    ids=["folders", "csv", "spaces", "spreadsheet", "utf-16"],
)
def test_top_1_with_its_interval(cli, colours, table):
    if table:
        Path("labels.csv").write_bytes(table)
    accuracy = cli(colours, "--json", "--labels", "labels.csv" if table else "images").json["accuracy"]["quantized"]
    assert (
        accuracy["top1"] == {"percent": 75, "interval": pytest.approx([30.06, 95.44], abs=0.01)}
        and accuracy["top5"]["percent"] == 100
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("a.png,0\nb.png,1", "no label for '2/c.png'"),
        ("a.png,red", "not a class number"),
        ("a.png,\nb.png,1", "line 1: has no class"),
        ("a,1\nb,2\nc,3\nd,3", "classes are 0 to 2"),
    ],
)
def test_labels_that_do_not_fit(cli, colours, table, message):
    Path("labels.csv").write_text(table)
    assert message in cli(colours, "--labels", "labels.csv", code=1).err


def test_map_against_yolo_labels_through_the_letterbox(cli, tmp_path):
    output = detections("yolov5")
    output[0, :3, 1] += 32
    onnx.save(
        passing_on([1, 3, 128, 128], lambda net, x: net.Add(net.Mul(net.ReduceMean(x, keepdims=0), 0.0), output)),
        "m.onnx",
    )
    Image.new("RGB", (256, 128)).save("a.png")
    Path("labels").mkdir()
    Path("labels/a.txt").write_text(
        "".join(f"{min(index, 1)} {(30 * index + 20) / 128} {50 / 64} {20 / 128} {20 / 64}\n" for index in range(3))
    )
    assert "100.0 (no interval)" in cli("compare m.onnx m.onnx --data a.png --preset yolo --labels labels").out


def test_a_users_metric_is_called_for_each_model(cli, colours):
    onnx.save(
        passing_on([1, 3, 4, 4], lambda net, x: net.Mul(net.ReduceMean(x, axes=[2, 3], keepdims=0), 2.0)), "twice.onnx"
    )
    Path("mine.py").write_text(
        "def red(results):\n    return {name: outputs['y'][0, 0] for name, outputs in results}\n"
    )
    metrics = cli(colours.replace("m.onnx --", "twice.onnx --"), "--metric", "mine.py:red", "--json").json["metrics"]
    assert (metrics["float"]["0/a.png"], metrics["quantized"]["0/a.png"], metrics["float"]["1/b.png"]) == (255, 510, 0)


def test_inspect_counts_by_hand_and_explains_float_kernels(cli, project):
    report = cli("inspect model.onnx --input-shape x=2x3x16x16 --json").json
    assert report["macs"] == 2 * (256 * 16 * 27 + 2 * 64 * 16 * 144 + 64 * 16 * 9 + 160)
    assert report["parameters"] == 16 * 27 + 2 * 16 * 144 + 16 * 9 + 160
    assert {node["reason"] for node in report["nodes"]} == {"its weights are float"}
    cli("quantize-static model.onnx --random 2 --activation-type uint16 -o wide.onnx")
    assert "no kernel for uint16 activations" in " ".join(cli("inspect wide.onnx").out.split())


def test_bench_sweeps_and_reports(cli, project):
    cli("quantize-static model.onnx --data samples.npy -o q.onnx")
    rows = cli(
        "bench model.onnx q.onnx --data samples.npy --runs 5 --profile --json --batch-size 1 --batch-size 3 --threads "
        "1 --threads 2"
    ).json["results"]
    assert [(row["threads"], row["batch_size"]) for row in rows[::2]] == [(1, 1), (1, 3), (2, 1), (2, 3)]
    first, second = rows[:2]
    assert second["speedup"] == pytest.approx(first["median_ms"] / second["median_ms"])
    assert second["median_ms"] <= second["p90_ms"] <= second["p99_ms"] and second["peak_memory_bytes"] is not None
    assert (first["integer_kernels"]["integer"], second["integer_kernels"]["integer"]) == (0, 5)
    assert "QLinearConv" in second["profile_ms"] and "QLinearConv" not in first["profile_ms"]


def test_the_speed_gate(cli, project):
    shutil.copy("model.onnx", "same.onnx")
    assert "| Median ms |" in cli("bench model.onnx same.onnx --runs 3 --min-speedup 0 --markdown").out
    assert "short of --min-speedup" in cli("bench model.onnx same.onnx --runs 3 --min-speedup 1e9", code=3).err


def test_inputs_bound_to_a_device_give_the_same_outputs(project):
    feed = nets.feeds_for(nets.classifier())[0]
    session = Session(project / "model.onnx", Runtime(), "the model")
    np.testing.assert_array_equal(session.bound_on("cpu", 0, feed)().copy_outputs_to_cpu()[0], session.run(feed)["y"])


def test_a_table_is_handed_to_tensorrt_as_flatbuffers(tmp_path):
    from quantkit.commands.bench import with_tensorrt_table

    options = with_tensorrt_table(Runtime(), Path(__file__).parents[1] / "fixtures" / "v1.calib", tmp_path).options
    assert (options["trt_int8_enable"], options["trt_int8_use_native_calibration_table"]) == ("True", "False")
    assert quantkit.export_table(options["trt_int8_calibration_table_name"], format="json").report["tensors"] == 4


@pytest.mark.parametrize("samples", [1, 2, 3, 8])
def test_a_layer_behind_a_pool_gets_its_true_error_or_no_figure(samples):
    net, gains = nets.Net(), np.geomspace(0.02, 1, 16)
    x = net.Conv(net.input("x", [1, 8, 6, 6]), net.weights(16, 8, 1, 1) * gains.reshape(-1, 1, 1, 1), 3 * gains)
    x = net.Flatten(net.GlobalAveragePool(net.Relu(x)))
    model = net.model(net.Gemm(x, net.weights(10, 16) / gains, transB=1, name="head"))
    feeds = nets.feeds_for(model, 32)
    quantized = quantkit.quantize_static(model, data=feeds)
    assert quantized.report["steps"]["equalize"]
    report = quantkit.compare(model, quantized.model, data=feeds[:samples], layers=True).report
    own = next(layer["own_db"] for layer in report["layers"] if layer["name"] == "head")
    assert own is None if samples < 4 else own > report["check"]["sqnr_db"] - 3
