"""Calibration files, shards and tables."""

import io
import json
import struct
import zipfile
from pathlib import Path

import nets
import numpy as np
import onnx
import oracles
import pytest
from awkward import KINDS
from conftest import save_photos

import quantkit
from quantkit.calibration.file import encode, read_calibration

FIXTURES = Path(__file__).parents[1] / "fixtures"
METHODS = ["auto", "minmax", "entropy", "percentile", "mse"]
FORMATS = ["trt", "flatbuffers", "json", "ort-json", "ort-text"]


def ranges(source, **options):
    return json.loads(quantkit.export_table(source, format="json", **options).content)


def test_every_float_activation_is_recorded_under_its_own_name_with_its_exact_extremes():
    model = nets.classifier()
    feeds = nets.feeds_for(model)
    found = ranges(quantkit.calibrate(model, data=feeds).content, method="minmax")
    names = [node.output[0] for node in model.graph.node]
    assert set(found) == {"x", *names}
    del model.graph.output[:]
    model.graph.output.extend(map(nets.info, names))
    for index, name in enumerate(names):
        values = oracles.run(model, feeds, index)
        assert found[name] == pytest.approx([values.min(), values.max()], abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_works_from_the_file_alone_on_varying_shapes(method):
    model, feeds = nets.encoder(), nets.token_feeds(32)
    content = quantkit.calibrate(model, data=feeds).content
    via_file = quantkit.quantize_static(model, calibration=content, method=method)
    direct = quantkit.quantize_static(model, data=feeds, method=method)
    assert via_file.report["check"]["kind"] == "smoke" and via_file.report["check"]["sqnr_db"] is None
    assert oracles.sqnr(model, via_file.model, feeds) == pytest.approx(
        oracles.sqnr(model, direct.model, feeds), abs=0.5
    )
    assert oracles.sqnr(model, via_file.model, feeds) > 25


def test_the_file_passes_on_its_method_and_preprocessing(cli, project):
    cli("calibrate model.onnx --data photos --preset inception --method entropy -o m.calib")
    report = cli("quantize-static model.onnx --calibration m.calib --eval-data photos -o q.onnx --json").json
    assert (report["method"], report["check"]["kind"]) == ("entropy", "real")
    assert cli("inspect m.calib --json").json["preprocessing"]["mean"] == [0.5]
    assert "crop to 16x16" in cli("inspect m.calib").out


def test_another_models_calibration_is_refused():
    content = quantkit.calibrate(nets.classifier(seed=1), random=1).content
    with pytest.raises(quantkit.QuantkitError, match="another model"):
        quantkit.quantize_static(nets.classifier(), calibration=content)


def test_a_version_3_file_opens_whole():
    calibration = read_calibration(FIXTURES / "v3.calib")
    with zipfile.ZipFile(FIXTURES / "v3.calib") as old, zipfile.ZipFile(io.BytesIO(encode(calibration))) as new:
        assert all(old.read(name) == new.read(name) for name in old.namelist() if name.endswith(".npy"))
        before, after = (json.loads(each.read("calibration.json")) for each in (old, new))
    assert before["version"] == 3 and len(before["parts"]) == 2
    assert (before["parts"], before["tensors"]) == (after["parts"], after["tensors"])


def test_a_version_1_file_opens_whole():
    path = FIXTURES / "v1.calib"
    assert ranges(path, method="minmax")["x"] == [-5, 1]
    result = quantkit.quantize_static(FIXTURES / "v1.onnx", calibration=path)
    assert result.report["integer_kernels"] == {"integer": 2, "weighted": 2} and result.report["samples"] == 4
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(io.BytesIO(encode(read_calibration(path)))) as new:
        assert all(old.read(name) == new.read(name) for name in old.namelist() if name.endswith(".npy"))
        assert (
            json.loads(old.read("calibration.json"))["tensors"] == json.loads(new.read("calibration.json"))["tensors"]
        )


def test_damaged_and_newer_files_get_a_clear_error(cli, tmp_path):
    content = (FIXTURES / "v1.calib").read_bytes()
    for damaged in (content[:100], content[:-40], content[:300] + bytes(50) + content[350:]):
        (tmp_path / "bad.calib").write_bytes(damaged)
        assert "damaged calibration file" in cli("export-table bad.calib -o t --format json", code=1).err
    with zipfile.ZipFile(tmp_path / "new.calib", "w") as archive:
        archive.writestr("calibration.json", json.dumps({"format": "quantkit-calibration", "version": 99}))
    assert "Upgrade quantkit" in cli("inspect new.calib", code=1).err


def with_member(name, change):
    """The fixture of version 2, with one member's bytes changed."""
    with zipfile.ZipFile(FIXTURES / "v2.calib") as given, zipfile.ZipFile("bad.calib", "w") as archive:
        for each in given.namelist():
            archive.writestr(each, change(given.read(each)) if each == name else given.read(each))
    return f"quantize-static {FIXTURES / 'v1.onnx'} --calibration bad.calib -o q.onnx"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("input_shapes", 0),
        ("input_shapes", {"x": [2**40, 3]}),
        ("samples", []),
        ("preprocessing", 0.5),
        ("preprocessing", {"mean": "x"}),
        ("shard", [1, 0.5]),
        ("shard", [1, 2**40]),
        ("percentile", 10**400),
        ("exponent", 0.5),
        ("exponent", 5000),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_field_of_the_wrong_kind_is_damage(cli, key, value):
    def change(content):
        manifest = json.loads(content)
        (manifest if key in manifest else manifest["tensors"][0])[key] = value
        return json.dumps(manifest)

    assert "damaged" in cli(with_member("calibration.json", change), code=1).err


@pytest.mark.parametrize("old_and_new", [(b"<f4", b"<i4"), (b"), }", b"    ")])
def test_an_array_with_a_wrong_header_is_damage(cli, old_and_new):
    assert "damaged" in cli(with_member("low.npy", lambda content: content.replace(*old_and_new, 1)), code=1).err


def test_a_number_too_large_for_a_float_is_a_damaged_table(cli):
    Path("t.json").write_text(json.dumps({"x": [0, 10**400]}))
    assert "damaged table" in cli("export-table t.json -o t --format trt", code=1).err


def test_shards_merge_in_any_order_to_the_ranges_of_one_run(cli, project):
    (project / "shards").mkdir()
    line = "calibrate model.onnx --data photos --preset imagenet --limit 10"
    cli(f"{line} -o whole.calib")
    shards = [f"shards/{index}.calib" for index in (3, 1, 2)]
    for path in shards:
        cli(f"{line} --shard {Path(path).stem}/3 -o {path}")
    for method in METHODS:
        assert ranges(shards, method=method) == ranges("shards", method=method) == ranges("whole.calib", method=method)
    assert cli("quantize-static model.onnx --calibration shards -o q.onnx --json").json["samples"] == 10
    assert "Missing calibration shard 2/3" in cli("export-table -o t --format trt", *shards[:2], code=1).err
    assert "repeated" in cli("export-table -o t --format trt", *shards, shards[0], code=1).err
    cli(f"{line} --shard 1/3 --mean 0.1 -o shards/1.calib")
    assert "differ in preprocessing" in cli("export-table shards -o t --format trt", code=1).err


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "ranges.json"
    path.write_text(json.dumps({"a": [-5, 1], "b/ü c": [-3, -2], "one": [0, 1]}))
    return path


def test_the_tensorrt_cache_holds_amax_over_127(table):
    lines = quantkit.export_table(table, format="trt", trt_version=8601).content.decode().splitlines()
    assert lines[0] == "TRT-8601-EntropyCalibration2" and lines[3] == "one: 3c010204"
    assert struct.unpack(">f", bytes.fromhex(lines[1].removeprefix("a: ")))[0] * 127 == pytest.approx(5)


def test_the_runtime_reads_the_flatbuffers_table(table):
    from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable

    root = TrtTable.GetRootAs(quantkit.export_table(table, format="flatbuffers").content)
    entries = map(root.Dict, range(root.DictLength()))
    assert {each.Key().decode(): float(each.Value()) for each in entries} == {"a": 5, "b/ü c": 3, "one": 1}


def test_the_runtime_reads_ort_json(table, tmp_path):
    from onnxruntime.quantization import calibrate

    if not hasattr(calibrate, "load_tensors_data"):
        pytest.skip("this onnxruntime has no reader for its own JSON")
    quantkit.export_table(table, tmp_path / "ort.json", format="ort-json")
    assert [each.item() for each in calibrate.load_tensors_data(tmp_path / "ort.json")["a"].range_value] == [-5, 1]


def test_the_runtimes_own_tables_are_read(tmp_path):
    from onnxruntime.quantization import calibrate, write_calibration_table

    entry = calibrate.TensorData(lowest=np.array([-1], "f"), highest=np.array([4], "f"))
    write_calibration_table(calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, {"a": entry}), dir=str(tmp_path))
    found = [ranges(tmp_path / f"calibration.{suffix}")["a"] for suffix in ("json", "cache", "flatbuffers")]
    assert found == [[-1, 4], [-4, 4], [-4, 4]]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_converts_back(table, tmp_path, name):
    quantkit.export_table(table, tmp_path / "converted", format=name)
    assert ranges(tmp_path / "converted")["a"] == pytest.approx([-5, 1 if "json" in name else 5])


@pytest.mark.parametrize("name", FORMATS)
def test_a_tensorrt_cache_round_trips_bit_for_bit(tmp_path, name):
    bits = np.random.default_rng(0).integers(0x30000000, 0x45000000, 2000)
    content = (
        "TRT-7000-MinMaxCalibration\n"
        + "".join(f"(Layer* {index}) [x]: {each:08x}\n" for index, each in enumerate(bits))
    ).encode()
    (tmp_path / "real.cache").write_bytes(content)
    quantkit.export_table(tmp_path / "real.cache", tmp_path / "between", format=name)
    again = quantkit.export_table(tmp_path / "between", format="trt").content
    assert sorted(again.split(b"\n")[1:]) == sorted(content.split(b"\n")[1:])


def test_a_qdq_model_and_a_table_stand_in_for_each_other(cli, project):
    cli("quantize-static model.onnx --data samples.npy --target tensorrt --skip equalize --skip smooth -o trt.onnx")
    cli("export-table trt.onnx -o model.cache --format trt")
    outcome = cli("quantize-static model.onnx --calibration model.cache --target tensorrt -o again.onnx")
    assert "matched 5 of the 5" in outcome.err and "are skipped" in outcome.err
    assert ranges("again.onnx") == ranges("trt.onnx")
    assert "has no range for" in cli("quantize-static model.onnx --calibration model.cache -o cpu.onnx").err
    (project / "other.json").write_text('{"unrelated": [0, 1]}')
    assert "None of the table's" in cli("quantize-static model.onnx --calibration other.json -o no.onnx", code=1).err


def yolov3():
    net = nets.Net()
    x = net.LeakyRelu(
        net.conv(net.input("input_1", [1, 3, "height", "width"]), 3, 8, strides=[4, 4]), alpha=0.1, out="leaky:0"
    )
    x = net.Sigmoid(net.Reshape(net.conv(x, 8, 6, strides=[4, 4]), [1, 6, -1]))
    boxes, scores = net.Split(x, [4, 2], axis=1, outputs=2)
    sizes = net.Tile(net.input("image_shape", [1, 2]), [1, 2])
    boxes = net.Mul(net.Transpose(boxes, perm=[0, 2, 1]), sizes, out="boxes:0")
    return net.model(
        boxes,
        scores,
        nets.info(net.NonMaxSuppression(boxes, scores, [50], [0.5], [0.5], out="chosen:0"), None, nets.INT64),
    )


def test_yolov3_from_photos_to_a_table_and_a_model(cli, tmp_path):
    onnx.save(yolov3(), tmp_path / "v3.onnx")
    save_photos(tmp_path / "photos")
    cli("calibrate v3.onnx --data photos --preset yolov3 --size 96 --method entropy -o v3.calib")
    assert ranges("v3.calib", method="minmax")["image_shape"] == [37, 51]
    assert "colon" in cli("export-table v3.calib -o v3.cache --format trt").err
    assert not cli("export-table v3.calib -o v3.flatbuffers --format flatbuffers").err
    check = cli("quantize-static v3.onnx --calibration v3.calib --eval-data photos -o q.onnx --json").json["check"]
    assert check["sqnr_db"] > 25 and check["outputs"][2]["length_changes"] > 0


@pytest.mark.parametrize(("kind", "pinned"), json.loads((FIXTURES / "fingerprints.json").read_text()).items())
def test_fingerprints_are_those_that_version_1_files_hold(kind, pinned):
    assert quantkit.calibrate(KINDS[kind](), random=1).report["fingerprint"].startswith(pinned)
