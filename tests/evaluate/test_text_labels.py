"""Tags, answers and rankings, scored on the user's own files and checked against naive scorers."""

import csv
import json
import math
import re
from pathlib import Path

import nets
import numpy as np
import onnx
import pytest
from nets import INT64

from quantkit.evaluate.tasks.answer import match_and_f1
from quantkit.evaluate.tasks.tag import entities

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "ann", "##e", "lee", "met", "in", "rome", "who", "where", "-", "."]
TAGS = ["O", "B-PER", "I-PER", "B-LOC"]


def save_model(folder, table, outputs, **config):
    """It looks each token's scores up in a table, so a test can say what it answers."""
    folder.mkdir()
    marks = [{"SpecialToken": {"id": each, "type_id": 0}} for each in ("[CLS]", "[SEP]")]
    first, second = ({"Sequence": {"id": each, "type_id": 0}} for each in "AB")
    template = {
        "type": "TemplateProcessing",
        "single": [marks[0], first, marks[1]],
        "pair": [marks[0], first, marks[1], second, marks[1]],
        "special_tokens": {each: {"id": each, "ids": [PIECES.index(each)], "tokens": [each]} for each in PIECES[2:4]},
    }
    pieces = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": template,
        "model": pieces | {"vocab": {each: n for n, each in enumerate(PIECES)}, "max_input_chars_per_word": 99},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    net = nets.Net()
    ids, _ = (net.input(name, ["batch", "tokens"], INT64) for name in ("input_ids", "attention_mask"))
    onnx.save(net.model(*outputs(net, net.Gather(np.float32(table), ids))), folder / "model.onnx")


def scores(cli, line, *more):
    report = cli(line, "--json", *more).json
    return {name: each["percent"] for name, each in report["accuracy"]["quantized"].items()}


def naive_entities(tags):
    text = "".join(f"<{place}:{tag}>" for place, tag in enumerate(tags))
    runs = re.finditer(r"<(\d+):[BI]-(\w+)>(?:<(\d+):I-\2>)*", text)
    return {(int(each[1]), int(each[3] or each[1]), each[2]) for each in runs}


def test_entities_are_those_of_a_regular_expression():
    for tags in np.random.default_rng(0).choice([*TAGS, "I-LOC"], (300, 7)).tolist():
        assert entities(tags) == naive_entities(tags)
    assert entities(["S-A", "B-A", "E-A", "I-A", "U-A"]) == {(0, 0, "A"), (1, 2, "A"), (3, 3, "A"), (4, 4, "A")}


SENTENCES = [("Anne Lee met Ann in Rome", "B-PER I-PER O B-PER O B-LOC"), ("Rome met Lee", "B-PER O B-PER")]
OTHER_ORDER = ["O", "B-LOC", "B-PER", "I-PER"]
TAG_FILES = {
    "test.txt": "-DOCSTART- -X- O O\n\n"
    + "\n\n".join("\n".join(map(" NN ".join, zip(*map(str.split, each), strict=True))) for each in SENTENCES),
    "test.tsv": "tokens\ttags\n" + "".join(f"{words}\t{tags}\n" for words, tags in SENTENCES),
    "test.csv": "words,labels\n" + "".join(f'"{words.split()}","{tags.split()}"\n' for words, tags in SENTENCES),
    "test.jsonl": "\n".join(
        json.dumps({"tokens": words.split(), "ner_tags": list(map(OTHER_ORDER.index, tags.split()))})
        for words, tags in SENTENCES
    ),
}


@pytest.fixture
def tagger(tmp_path):
    # The second piece of "Anne" says B-LOC, and must not count.
    says = {"ann": 1, "##e": 3, "lee": 2, "rome": 3}
    table = 9 * np.eye(4)[[says.get(each, 0) for each in PIECES]]
    config = {"architectures": ["BertForTokenClassification"], "id2label": dict(enumerate(TAGS))}
    save_model(tmp_path / "ner", table, lambda net, x: [net.Identity(x, out="logits")], **config)
    save_model(tmp_path / "wrong", np.roll(table, 1, 0), lambda net, x: [net.Identity(x, out="logits")], **config)


@pytest.mark.parametrize("name", TAG_FILES)
def test_entity_f1_from_each_kind_of_file(cli, tagger, name):
    Path(name).write_text(TAG_FILES[name])
    Path("names.txt").write_text("\n".join(OTHER_ORDER))
    line = f"--data {name} --max-drop 1 --class-names names.txt"
    # Of five true entities and five found, only the second sentence's Rome is wrong.
    assert scores(cli, f"compare ner ner {line}") == {"entity_f1": 80}
    assert "past --max-drop" in cli(f"compare ner wrong {line}", code=3).err


def test_a_line_without_its_tag_is_named(cli, tagger):
    Path("test.conll").write_text("Ann B-PER\nmet\n")
    assert "line 2" in cli("compare ner ner --data test.conll", code=1).err


def test_a_metric_can_ask_for_the_samples(cli, tagger):
    Path("test.tsv").write_text(TAG_FILES["test.tsv"])
    Path("metric.py").write_text(
        "import subprocess\n"
        "def own(results, samples):\n"
        "    subprocess.run(['echo', 'noise'])\n"
        "    sample = samples[next(iter(results))[0]]\n"
        "    return {'ids': sample['inputs']['input_ids'].size, 'text': len(sample['text']),"
        " 'tags': len(sample['label']['tags'])}\n"
    )
    report = cli("compare ner ner --data test.tsv --metric metric.py:own --json").json
    assert report["metrics"]["float"] == {"ids": 9, "text": 24, "tags": 6}


def test_answers_are_compared_as_squad_defines_it():
    assert match_and_f1("The Eiffel tower!", ["Paris", "eiffel Tower"]) == (1, 1)
    assert match_and_f1("in old Rome", ["Rome Italy"]) == (0, pytest.approx(2 * (1 / 3) * (1 / 2) / (1 / 3 + 1 / 2)))
    assert (match_and_f1("", []), match_and_f1("Rome", [])) == ((1, 1), (0, 0))


def test_a_span_is_the_contexts_own_text_and_never_the_questions(cli, tmp_path):
    def outputs(net, x):
        return [net.Gather(x, side, axis=2, out=name) for side, name in enumerate(("start_logits", "end_logits"))]

    table = np.array([[each in ("ann", "who"), each in ("lee", "who")] for each in PIECES]) * [9, 9]
    table[PIECES.index("who")] = 20
    save_model(tmp_path / "qa", table, outputs)
    save_model(tmp_path / "wrong", np.roll(table, 3, 0), outputs)
    asked = [{"question": "Who met", "answers": [{"text": each}]} for each in ("Anne-Lee", "Anne-Lee in Rome")]
    Path("dev.json").write_text(
        json.dumps({"data": [{"paragraphs": [{"context": "Met Anne-Lee in Rome.", "qas": asked}]}]})
    )
    assert scores(cli, "compare qa qa --data dev.json --min-agreement 99") == {"f1": 75, "exact_match": 50}
    assert "past --max-drop" in cli("compare qa wrong --data dev.json --max-drop 1", code=3).err


def naive_ndcg_and_recall(rows, likeness, among_all):
    figures = []
    for query in {query for query, _, grade in rows if grade}:
        grades = {passage: grade for own, passage, grade in rows if own == query}
        ranked = sorted({passage for _, passage, _ in rows} if among_all else grades, key=lambda p: -likeness(query, p))
        gains = [[grades.get(each, 0) for each in ranked], sorted(grades.values(), reverse=True)]
        got, ideal = (sum(gain / math.log2(place + 2) for place, gain in enumerate(each[:10])) for each in gains)
        figures.append((got / ideal, sum(map(bool, gains[0][:10])) / sum(map(bool, gains[1]))))
    return dict(zip(("ndcg10", "recall10"), 100 * np.mean(figures, 0), strict=True))


@pytest.mark.parametrize("is_cross", [False, True])
def test_rankings_score_as_a_naive_loop_does(cli, tmp_path, is_cross):
    rng = np.random.default_rng(0)
    table, words = rng.standard_normal((len(PIECES), 1 if is_cross else 8)), PIECES[6:12]
    texts = list(dict.fromkeys(" ".join(sorted(rng.choice(words, length))) for length in rng.integers(2, 7, 60)))
    rows = [(query, str(each), int(rng.integers(3))) for query in texts[:4] for each in rng.permutation(texts[4:])[:14]]
    with Path("pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("query", "passage", "relevance"), *rows])

    def outputs(net, x):
        return [
            net.ReduceSum(x, [1], keepdims=0, out="logits") if is_cross else net.Identity(x, out="last_hidden_state")
        ]

    def summed(text):
        return table[[2, *map(PIECES.index, text.split()), 3]].sum(0)

    def likeness(query, passage):
        return summed(passage)[0] if is_cross else summed(query) @ summed(passage) / np.linalg.norm(summed(passage))

    save_model(tmp_path / "ranker", table, outputs)
    save_model(tmp_path / "wrong", rng.permutation(table), outputs)
    expected = naive_ndcg_and_recall(rows, likeness, among_all=not is_cross)
    assert scores(cli, "compare ranker ranker --data pairs.csv --max-drop 0") == pytest.approx(expected)
    assert "short of" in cli("compare ranker wrong --data pairs.csv --min-agreement 90", code=3).err
