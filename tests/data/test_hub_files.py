"""Tables, configs and caches as Hugging Face and its users leave them."""

import json
import os
from pathlib import Path

import nets
import numpy as np
import onnx
import platforms
import pytest
from awkward import with_external_data
from conftest import save_tokenizer
from PIL import Image

import quantkit
from quantkit.data.config import DataConfig
from quantkit.data.images import to_array
from quantkit.data.processor_config import hugging_face_preprocessing
from quantkit.data.text import read_texts
from quantkit.data.tokenizer import Tokenizer

TEXTS = ['a "cat", sat', "größer", "cat; cat"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.tsv", 'text\tlabel\na "cat", sat\t1\ngrößer\t0\ncat; cat\t1\n'),
        ("t.csv", '\ufeffLabel,Sentence\r\n1,"a ""cat"", sat"\r\n\r\n0,größer\r\n1,cat; cat'),
        ("t.csv", 'My data;;\nid;text;LABEL\n7;"a ""cat"", sat";1\n8;größer;0\n9;"cat; cat";1\n'),
        (
            "t.jsonl",
            "\n".join(
                json.dumps({"label": label, "review": text}) for text, label in zip(TEXTS, (1, 0, 1), strict=True)
            ),
        ),
    ],
)
def test_tables_of_texts(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8", newline="")
    found = read_texts(tmp_path / name, DataConfig())
    assert [text for (text,) in found.texts.values()] == TEXTS and list(found.labels.values()) == ["1", "0", "1"]


def test_an_ambiguous_table_names_its_columns_and_the_flag(tmp_path):
    (path := tmp_path / "t.csv").write_text("premise,hypothesis,label\na cat,sat,1\n")
    with pytest.raises(quantkit.QuantkitError, match=r"'premise', 'hypothesis'.*--text-column"):
        read_texts(path, DataConfig())
    assert list(read_texts(path, DataConfig(text_column=["hypothesis", "Premise"])).texts.values()) == [
        ("sat", "a cat")
    ]


def test_a_table_scores_and_gates_with_the_tokenizer_beside_the_model(cli, tmp_path):
    for name, cat in (("m.onnx", 2.5), ("q.onnx", 0.5)):
        net, table = nets.Net(), np.tile([1.0, 0.0], (6, 1))
        table[3] = 1, cat
        onnx.save(
            net.model(
                net.ReduceMean(
                    net.Gather(table, net.input("input_ids", [1, "n"], nets.INT64)), axes=[1], keepdims=0, out="y"
                )
            ),
            name,
        )
    save_tokenizer(tmp_path / "tokenizer.json")
    Path("config.json").write_text(
        json.dumps({"architectures": ["AForSequenceClassification"], "id2label": {"0": "NO", "1": "YES"}})
    )
    Path("t.tsv").write_text("text\tlabel\na cat\tyes\nsat\tno\na\tno\nsat\tyes\n")
    outcome = cli("compare m.onnx q.onnx --data t.tsv --max-drop 24", code=3)
    assert "the drop is 25.00 points" in outcome.err and "75.0 (" in outcome.out and "Top-5" not in outcome.out
    cli("compare m.onnx q.onnx --data t.tsv --max-drop 25")


def test_the_tokenizers_config_sets_the_limit_and_the_padding(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"model_max_length": 3, "pad_token": {"content": "[UNK]"}})
    )
    tokenizer = Tokenizer(save_tokenizer(tmp_path / "tokenizer.json"))
    assert tokenizer.encode(["a cat sat a"], 5)["ids"].tolist() == [2, 3, 4, 1, 1]
    assert tokenizer.encode(["a", "cat"])["ids"].tolist() == [2, 3]


NORMALISED = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.25, 0.2]}
SQUARE = {"size": {"height": 8, "width": 8}}
PIXEL = np.array([255, 102, 0])


@pytest.mark.parametrize(
    ("config", "shape", "first", "last"),
    [
        (SQUARE | NORMALISED, (8, 8), [1, 0, -1.5], [1, 0, -1.5]),
        (SQUARE | NORMALISED | {"include_top": True}, (8, 8), [2, 0, -7.5], [2, 0, -7.5]),
        (SQUARE | {"rescale_offset": True, "rescale_factor": 1 / 127.5}, (8, 8), [1, -0.2, -1], [1, -0.2, -1]),
        (SQUARE | {"do_flip_channels": True}, (8, 8), [0, 0.4, 1], [0, 0.4, 1]),
        ({"size": {"shortest_edge": 8, "longest_edge": 40}}, (8, 16), [1, 0.4, 0], [1, 0.4, 0]),
        ({"size": {"shortest_edge": 8, "longest_edge": 12}}, (6, 12), [1, 0.4, 0], [1, 0.4, 0]),
        ({"size": {"longest_edge": 8}, "do_pad": True} | NORMALISED, (8, 8), [1, 0, -1.5], [0, 0, 0]),
    ],
)
def test_image_processors(config, shape, first, last):
    pixels = to_array(Image.new("RGB", (40, 20), tuple(PIXEL)), hugging_face_preprocessing(config))
    assert pixels.shape[1:] == shape
    np.testing.assert_allclose([pixels[:, 0, 0], pixels[:, -1, -1]], [first, last], atol=1e-5)


def test_a_key_that_changes_pixels_and_is_not_known_is_named(cli, project):
    Path("preprocessor_config.json").write_text(json.dumps({"size": 16, "processor_class": "A", "do_thumbnail": True}))
    assert "'do_thumbnail'" in cli("calibrate model.onnx --data photos -o c", code=1).err


def test_a_yolov5_classifier_is_cropped_and_not_letterboxed(project):
    model = nets.classifier()
    onnx.helper.set_model_props(model, {"stride": "32", "names": "{0: 'cat'}"})
    steps = quantkit.calibrate(model, data=project / "photos").report["preprocessing"]
    assert (steps["resize"], steps["mean"][0]) == ("crop", 0.485)


@pytest.mark.parametrize("link", [pytest.param(os.symlink, marks=platforms.needs_symlinks), os.link])
def test_a_model_whose_files_are_links_into_a_cache(tmp_path, link):
    for name in ("made", "blobs", "snapshot"):
        (tmp_path / name).mkdir()
    net = nets.Net()
    model = net.model(net.linear(net.linear(net.input("x", [1, 128]), 128, 128), 128, 4))
    with_external_data(model, tmp_path / "made" / "m.onnx")
    for index, file in enumerate(list((tmp_path / "made").iterdir())):
        link(file.rename(tmp_path / "blobs" / str(index)), tmp_path / "snapshot" / file.name)
    assert (
        quantkit.quantize_static(tmp_path / "snapshot" / "m.onnx", data=nets.feeds_for(model)).report["check"][
            "sqnr_db"
        ]
        > 30
    )
