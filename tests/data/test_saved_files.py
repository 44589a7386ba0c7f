"""Files as people really save them give what a clean one gives, or a message that names the cause."""

import json
import unicodedata

import numpy as np
import pytest

import quantkit
from quantkit.core.types import InputSpec
from quantkit.data.audio import AudioReader
from quantkit.data.config import DataConfig, ImageConfig
from quantkit.data.facts import ModelFacts
from quantkit.data.images import canvas_of
from quantkit.data.labels import class_labels, text_labels
from quantkit.data.preprocessing_choice import choose_preprocessing
from quantkit.data.text import read_texts
from quantkit.evaluate.labels import read_vocabulary
from quantkit.evaluate.tasks import ctc
from quantkit.files import text as text_files

TEXTS = ['"An open quote', "plain, with a comma", 'a closing quote"', "x" * 150_000]
RECORDS = [{"text": each, "label": 1} for each in TEXTS]
LINES = "".join(f"{json.dumps(each)}\n" for each in RECORDS)
QUOTED = ['"' + each.replace('"', '""') + '"' for each in TEXTS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("raw.tsv", "label\ttext\n" + "".join(f"1\t{each}\n" for each in TEXTS)),
        ("one column.tsv", "text\n" + "\n".join(TEXTS)),
        ("quoted.tsv", "label\ttext\n" + "".join(f"1\t{each}\n" for each in QUOTED)),
        ("one column.csv", "text\n" + "\n".join(QUOTED)),
        ("numpy.csv", "# text,label\n" + "".join(f"{each},1\n" for each in QUOTED)),
        ("array.json", json.dumps(RECORDS, indent=2)),
        ("lines.json", LINES),
        ("lines.ndjson", LINES),
    ],
    ids=lambda each: each[:16],
)
def test_no_row_is_lost(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [each for (each,) in read_texts(tmp_path / name, DataConfig()).texts.values()] == TEXTS


def test_half_an_emoji_is_replaced(tmp_path):
    (tmp_path / "a.jsonl").write_text(r'{"text": "so \ud83d\ude00 good \ud83d"}')
    assert list(read_texts(tmp_path / "a.jsonl", DataConfig()).texts.values()) == [("so \U0001f600 good \ufffd",)]


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(text_files.LARGEST_TEXT + 1)
    with pytest.raises(quantkit.QuantkitError, match="limit of 512 MiB"):
        read_texts(tmp_path / "huge.csv", DataConfig())


def test_a_transcript_is_the_rest_of_its_line(tmp_path):
    (tmp_path / "trans.txt").write_text("84-0 GO DO YOU HEAR\n84-1 YES\n")
    assert text_labels(tmp_path / "trans.txt", ["84-0.flac"], None) == {"84-0.flac": "GO DO YOU HEAR"}


def test_an_accent_counts_the_same_however_it_is_stored():
    tally = ctc._Tally()
    tally.add("größer é", "größer é", unicodedata.normalize("NFD", "größer é"))
    assert tally.accuracy().float["characters"].percent == 100


def test_class_folders_match_in_any_letter_case(tmp_path):
    for name in ("Cat", "DOG"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").touch()
    assert class_labels(tmp_path, ["Cat/a.png", "DOG/a.png"], ["dog", "cat"], None) == {"Cat/a.png": 1, "DOG/a.png": 0}


def test_vocabularies(tmp_path):
    facts = ModelFacts([], {}, tmp_path)
    (tmp_path / "symbols.txt").write_text("a  \n \nb\t\n")
    assert read_vocabulary(tmp_path / "symbols.txt", facts) == ["a", " ", "b"]
    (tmp_path / "vocab.json").write_text(json.dumps({"eng": {"<pad>": 0, "a": 1, "|": 2}, "deu": {"ä": 0}}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"target_lang": "eng"}))
    # Two added tokens follow the vocabulary, and shift nothing.
    assert ctc._symbols(read_vocabulary(tmp_path / "vocab.json", facts), 5, 0) == ["", "a", " ", "", ""]


def test_a_flac_with_no_stored_length(tmp_path):
    import soundfile

    soundfile.write(tmp_path / "a.flac", np.sin(np.arange(8000) / 9) / 2, 16000)
    content = bytearray((tmp_path / "a.flac").read_bytes())
    content[22:26] = bytes(4)
    (tmp_path / "streamed.flac").write_bytes(content)
    settings = {"feature_extractor": {"feature_extractor_type": "Wav2Vec2FeatureExtractor"}}
    (tmp_path / "processor_config.json").write_text(json.dumps(settings))
    reader = AudioReader(ModelFacts([InputSpec("x", np.dtype("f"), (1, None))], {}, tmp_path))
    assert np.array_equal(*(reader.read(tmp_path / name)["x"] for name in ("a.flac", "streamed.flac")))


def test_detr_stretches_to_a_size_and_yolos_rounds_its_sides(tmp_path):
    def recipe(kind, **flags):
        settings = {"image_processor_type": kind, "size": {"shortest_edge": 100, "longest_edge": 300}}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
        facts = ModelFacts([InputSpec("x", np.dtype("f"), (1, 3, None, None))], {}, tmp_path)
        return choose_preprocessing(ImageConfig(**flags), facts, None)

    assert recipe("DetrImageProcessor", size=(64,)).resize == "stretch"
    assert canvas_of(recipe("YolosImageProcessor"), 30, 20) == (96, 144)
