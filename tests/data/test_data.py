"""Images, arrays, text and readers, as people keep them."""

import json
import sys
from pathlib import Path

import nets
import numpy as np
import onnx
import platforms
import pytest
from conftest import save_photos, save_tokenizer
from PIL import Image, features

import quantkit
from quantkit.core.types import InputSpec
from quantkit.data.config import DataConfig
from quantkit.data.dataset import feeds, open_dataset
from quantkit.data.facts import ModelFacts

RAW = {"scale": 1}
SAVED_AS = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")]


def spec(*shape, name="x", dtype="f"):
    return InputSpec(name, np.dtype(dtype), shape)


def dataset(source, *specs, metadata=None, folder=None, **options):
    return open_dataset(
        DataConfig.of({"data": source, **options}), ModelFacts(specs or [spec(1, 3, 8, 8)], metadata or {}, folder)
    )


def load(*arguments, **options):
    return [feed for _, feed in feeds(dataset(*arguments, **options).samples)]


def names(*arguments, **options):
    return [name for sample in dataset(*arguments, **options).samples for name in sample.names]


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *(("RGB", f"a b ü 猫.{suffix}") for suffix in ("JPG", "jpeg", "PnG", "bmp", "webp", "tiff", "gif")),
        ("L", "a.png"),
        ("P", "a.png"),
        ("RGBA", "a.png"),
        ("LA", "a.png"),
        ("CMYK", "a.jpg"),
        ("I;16", "a.png"),
        ("I;16", "a.tif"),
    ],
)
def test_every_format_and_mode_gives_the_same_pixels(tmp_path, mode, name):
    grey = Image.new("RGB", (8, 8), (102,) * 3)
    (Image.new(mode, (8, 8), 102 * 257) if mode == "I;16" else grey.convert(mode)).save(tmp_path / name)
    assert load(tmp_path, **RAW)[0]["x"] == pytest.approx(np.full((1, 3, 8, 8), 102), abs=2)


def test_exif_rotation_is_applied(tmp_path):
    pixels, exif = np.zeros((4, 8, 3), np.uint8), Image.Exif()
    pixels[:, :4], exif[0x0112] = 255, 6
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    feed = load(tmp_path, spec(1, 3, 8, 4), spec(1, 2, name="size"), **RAW)[0]
    assert feed["x"][0, 0, :, 0].tolist() == [255] * 4 + [0] * 4 and feed["size"].tolist() == [[8, 4]]


def test_the_imagenet_preset_against_a_naive_pipeline(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 451, 3), np.uint8))
    image.save(tmp_path / "a.png")
    cropped = np.asarray(image.resize((385, 256), Image.Resampling.BILINEAR))[16:240, 80:304]
    expected = (cropped / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(
        load(tmp_path, spec(None, 224, 224, 3), preset="imagenet")[0]["x"][0], expected, atol=1e-5
    )


@pytest.mark.parametrize(("preset", "pad"), [("yolo", 114), ("yolov3", 128)])
def test_letterbox_pads_evenly(tmp_path, preset, pad):
    Image.new("RGB", (40, 20), (255, 0, 0)).save(tmp_path / "a.png")
    assert load(tmp_path, preset=preset)[0]["x"][0, 0, :, 0] * 255 == pytest.approx([pad] * 2 + [255] * 4 + [pad] * 2)


def test_single_steps_and_unusual_inputs(tmp_path):
    Image.new("RGB", (9, 9), (10, 20, 30)).save(tmp_path / "a.png")
    assert load(tmp_path, color="bgr", scale=1, mean=(1, 2, 3), std=2)[0]["x"][0, :, 0, 0].tolist() == [14.5, 9, 3.5]
    assert load(tmp_path, spec(1, 8, 8, 3, dtype="B"))[0]["x"][0, 0, 0].tolist() == [10, 20, 30]
    assert load(tmp_path, spec(1, 1, None, None), size=(4, 6), **RAW)[0]["x"].shape == (1, 1, 4, 6)
    assert load(tmp_path, spec(4, 3, 8, 8), **RAW)[0]["x"].shape == (4, 3, 8, 8)
    with pytest.raises(quantkit.UsageError, match="--size"):
        load(tmp_path, spec(1, 3, None, None), **RAW)


def test_normalisation_is_never_guessed(cli, project):
    assert "imagenet|inception|yolo|yolov3" in cli("calibrate model.onnx --data photos -o c", code=2).err
    line = "calibrate model.onnx --data photos --mean 123,117,104 -o c --json"
    assert cli(line).json["preprocessing"] == cli(line, "--scale", 1).json["preprocessing"]
    assert "Pass --std too" in cli(line, "--preset", "imagenet", code=2).json["error"]
    (project / "preprocessor_config.json").write_text(
        json.dumps({"size": 16, "image_mean": [0.1, 0.2, 0.3], "image_std": [1, 1, 2], "resample": 3})
    )
    outcome = cli("calibrate model.onnx --data photos -o c --json")
    steps = outcome.json["preprocessing"]
    assert "preprocessor_config.json" in outcome.err
    assert (steps["mean"], steps["std"], steps["interpolation"]) == ([0.1, 0.2, 0.3], [1, 1, 2], "bicubic")


def test_ultralytics_metadata_sets_the_preprocessing(project):
    metadata = {"stride": "32", "names": "{0: 'cat'}", "imgsz": "[32, 64]"}
    recipe = dataset(project / "photos", spec(1, 3, None, None), metadata=metadata).preprocessing
    assert (recipe.resize, recipe.size, recipe.mean) == ("letterbox", (32, 64), (0,))


@platforms.needs_symlinks
def test_folders_as_they_are_found(tmp_path):
    for name, count in (("data/cats", 20), ("data/dogs", 3), ("elsewhere", 3)):
        save_photos(tmp_path / name, count)
    root = tmp_path / "data"
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "cats" / "loop").symlink_to(root)
    for litter in (".DS_Store", "cats/._0.png", "cats/Thumbs.db", "cats/0.txt", "labels.csv"):
        (root / litter).write_text("litter")
    assert len(load(root, **RAW)) == 26
    chosen = names(root, limit=6, **RAW)
    assert [Path(name).parent.name for name in chosen] == ["cats", "cats", "dogs", "dogs", "linked", "linked"]
    assert chosen == names(root, limit=6, **RAW) != names(root, limit=6, seed=1, **RAW)


def test_corrupt_images_are_skipped_and_counted_until_a_tenth_are(cli, project):
    line, photos = "quantize-static model.onnx --data photos --preset imagenet -o q.onnx --json", project / "photos"
    (photos / "0.png").write_bytes((photos / "0.png").read_bytes()[:200])
    outcome = cli(line)
    assert "0.png: skipped" in outcome.err and (outcome.json["samples"], outcome.json["skipped_images"]) == (11, 1)
    (photos / "1.png").write_text("not an image")
    assert "More than a tenth" in cli(line, code=1).json["error"]


@pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="needs Pillow 11.3")
def test_avif_photos_are_read(tmp_path):
    Image.new("RGB", (8, 8), (200, 100, 50)).save(tmp_path / "a.avif")
    [feed] = load(tmp_path, **RAW)
    assert feed["x"].mean((0, 2, 3)) == pytest.approx([200, 100, 50], abs=4)


def test_photos_of_an_unread_format_count_as_unreadable_unless_a_copy_lies_beside_them(cli, project):
    line = "calibrate model.onnx --data photos --preset imagenet -o c --json"
    for index in range(13):
        (project / f"photos/{index}.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    report = cli(line).json
    assert (report["samples"], report["skipped_images"]) == (12, 1) and "convert it" in report["warnings"][0]
    (project / "photos/0.png").unlink()
    assert "More than a tenth" in cli(line, code=1).json["error"]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("calibrate free.onnx -o c --random 100000000", 2),
        ("calibrate free.onnx -o c --random 2 --input-shape x=1x3x100000x100000", 1),
        ("calibrate free.onnx -o c --data photos --preset imagenet --input-shape x=100000x3x224x224", 1),
        ("calibrate free.onnx -o c --data photos --preset imagenet --size 100000", 2),
        ("calibrate fixed.onnx -o c --random 2", 1),
    ],
)
def test_a_size_that_would_exhaust_the_memory_is_refused(cli, project, line, code):
    for name, shape in (("free", ["n", 3, "h", "w"]), ("fixed", [1, 3, 100_000, 100_000])):
        net = nets.Net()
        onnx.save(net.model(net.Relu(net.input("x", shape))), f"{name}.onnx")
    error = cli(line, code=code).err
    assert "limit of" in error or "from 1 to 100000" in error


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_past_the_pixel_limit_is_refused_without_decoding(cli, project):
    Image.new("1", (13_000, 12_000)).save(project / "huge.png")
    assert "150,000,000 pixels" in cli("calibrate model.onnx --data huge.png --preset imagenet -o c", code=1).err


@pytest.mark.parametrize(("encoding", "newline"), SAVED_AS)
def test_a_list_of_paths(project, encoding, newline):
    (project / "list.txt").write_bytes(newline.join(["photos/3.png", "", " photos\\1.png ", ""]).encode(encoding))
    assert names(project / "list.txt", **RAW) == ["photos/3.png", "photos/1.png"]


@pytest.mark.parametrize("layout", ["npy", "npz", "batched npy", "fortran", "files", "batched files", "test sets"])
@pytest.mark.parametrize("batch", [None, 1, 3])
def test_arrays_in_every_layout(tmp_path, layout, batch):
    rows = np.arange(12 * 10, dtype=np.float64).reshape(12, 2, 5)
    if layout == "npz":
        np.savez_compressed(source := tmp_path / "all.npz", x=rows, labels=np.arange(12))
    elif "files" in layout:
        for index, row in enumerate(rows):
            np.save((source := tmp_path) / f"{index}.npy", row[None] if "batched" in layout else row)
    elif layout == "test sets":
        for index, part in enumerate(rows.reshape(-1, batch or 1, 2, 5)):
            (folder := (source := tmp_path) / f"test_data_set_{index}").mkdir()
            onnx.save_tensor(onnx.numpy_helper.from_array(part.astype("f")), folder / "input_0.pb")
    else:
        np.save(
            source := tmp_path / "all.npy",
            {"npy": rows, "batched npy": rows[:, None], "fortran": np.asfortranarray(rows)}[layout],
        )
    loaded = [feed["x"] for feed in load(source, spec(batch, 2, 5))]
    assert {(each.shape, each.dtype.name) for each in loaded} == {((batch or 1, 2, 5), "float32")}
    assert np.array_equal(np.concatenate(loaded), rows)


@pytest.mark.parametrize(
    ("array", "wanted", "message"),
    [
        (np.zeros((4, 7)), spec(1, 5), "'x' takes 1x5, but the data is 4x7"),
        (np.array([[0.0], [np.nan]]), spec(1, 1), r"a.npy\[1\].*NaN"),
        (np.array([[2**40]]), spec(1, 1, dtype="int32"), "a cast would change"),
        (np.array([[0.5]]), spec(1, 1, dtype="int64"), "a cast would change"),
        (np.full((1, 3, 4, 4), 200, np.uint8), spec(1, 3, 4, 4), "raw pixels"),
        (np.array([{}]), spec(1), "pickled objects"),
    ],
)
def test_unfit_arrays_are_refused_by_name(tmp_path, array, wanted, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(quantkit.QuantkitError, match=message):
        load(tmp_path / "a.npy", wanted)


def test_an_array_past_the_size_limit_is_refused_from_its_header(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 1)})
    with pytest.raises(quantkit.QuantkitError, match="32 GiB"):
        load(tmp_path / "a.npy", spec(1, 1))


def test_several_inputs_by_name_with_safe_casts(tmp_path):
    specs = spec(None, None, name="ids", dtype="int64"), spec(None, None, name="mask", dtype="?")
    np.savez(tmp_path / "0.npz", ids=np.arange(3, dtype=np.int32), mask=np.ones(3, int))
    assert [(each.dtype.name, each.shape) for each in load(tmp_path, *specs)[0].values()] == [
        ("int64", (1, 3)),
        ("bool", (1, 3)),
    ]
    np.savez(tmp_path / "1.npz", ids=np.arange(3), masks=np.ones(3))
    with pytest.raises(quantkit.QuantkitError, match=r"1.npz: has no array for the input 'mask'. Nearest: 'masks'"):
        load(tmp_path, *specs)


@pytest.mark.parametrize(("encoding", "newline"), SAVED_AS)
@pytest.mark.parametrize(("length", "ids"), [(None, [[2, 3, 4], [5]]), (2, [[2, 3], [5, 0]])])
def test_lines_of_text(tmp_path, encoding, newline, length, ids):
    (tmp_path / "lines.txt").write_bytes(newline.join(["a cat sat", "", "größer"]).encode(encoding))
    specs = [spec(1, length, name=name, dtype="int64") for name in ("input_ids", "attention_mask", "token_type_ids")]
    loaded = load(tmp_path / "lines.txt", *specs, tokenizer=save_tokenizer(tmp_path / "tokenizer.json"))
    assert [feed["input_ids"][0].tolist() for feed in loaded] == ids
    assert all(np.array_equal(feed["attention_mask"], feed["input_ids"] > 0) for feed in loaded)


def test_text_without_the_extra_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    path = save_tokenizer(tmp_path / "tokenizer.json")
    with pytest.raises(quantkit.QuantkitError, match="pip install tokenizers"):
        load(path, spec(1, None, dtype="int64"), tokenizer=path)


def test_a_reader_function(cli, project):
    (project / "mine.py").write_text(
        "import numpy as np\n"
        "def samples():\n    print('chatter')\n    yield from ({'x': row} for row in np.load('samples.npy'))\n"
        "def broken():\n    yield 1 / 0\n"
    )
    assert cli("quantize-static model.onnx --reader mine.py:samples --limit 9 -o q.onnx --json").json["samples"] == 9
    assert "raised ZeroDivisionError" in cli("calibrate model.onnx --reader mine.py:broken -o c", code=1).err
    assert "no function 'absent'" in cli("calibrate model.onnx --reader mine.py:absent -o c", code=1).err


def test_random_data_warns_and_gets_no_accuracy_verdict():
    report = quantkit.quantize_static(nets.classifier(), random=2).report
    assert "calibrates poorly" in report["warnings"][0] and (report["check"]["kind"], report["check"]["sqnr_db"]) == (
        "smoke",
        None,
    )
