"""What the page says of changed samples and of the models that were tried."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image, ImageColor

from quantkit.evaluate.tasks import pictures
from quantkit.evaluate.tasks.boxes import Boxes
from quantkit.evaluate.tasks.classify import as_guesses
from quantkit.report.choices import Outcome, TradeOff
from quantkit.report.page.changes import changes_section
from quantkit.report.page.charts import Axis
from quantkit.report.page.content import SideBySide
from quantkit.report.page.tried import tried_section
from quantkit.report.verdict import Sides


def classified(before, after, label=None, names=("cat", "<dog>", "cat")):
    guesses = as_guesses(np.log(before), np.log(after), label, names)
    return changes_section([SideBySide("a.png", "", None, Sides(*guesses))])


@pytest.mark.parametrize(
    ("after", "marked"),
    [
        ([0.44, 0.37, 0.19], []),
        ([0.41, 0.42, 0.17], ["cat", "&lt;dog&gt;"]),
        ([0.55, 0.40, 0.05], ["42%", "18%", "55%", "5%"]),
    ],
)
def test_only_another_top_class_or_a_large_move_is_marked(after, marked):
    assert re.findall("<mark>(.*?)</mark>", classified([0.42, 0.40, 0.18], after)) == marked


def test_only_the_true_one_of_two_classes_with_one_name_is_ticked():
    guesses = re.findall("<li>(.*?)</li>", classified([0.5, 0.3, 0.2], [0.5, 0.3, 0.2], label=2))
    assert ["&check;" in guess for guess in guesses] == [False, False, True] * 2


@pytest.mark.parametrize("source", ["--class-names", "config.json", "folders"])
def test_a_classifiers_changes_have_names_and_the_true_class(cli, project, source):
    count = onnx.load("model.onnx").graph.output[0].type.tensor_type.shape.dim[1].dim_value
    names = [f"kind{chr(ord('a') + number)}" for number in range(count)]
    for name in names:
        Path("tree", name).mkdir(parents=True)
    for index, photo in enumerate(sorted(Path("photos").iterdir())):
        photo.rename(Path("tree", names[index % count], photo.name))
    flags = ""
    if source == "--class-names":
        names = [name.upper() for name in names]
        Path("names.txt").write_text("\n".join(names))
        flags = "--class-names names.txt"
    if source == "config.json":
        names = [name.title() for name in names]
        Path("config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    cli(f"quantize-dynamic model.onnx -o q.onnx --eval-data tree --labels tree --preset imagenet --html p.html {flags}")
    page = Path("p.html").read_text("utf-8")
    truths = re.findall(r'<div class="soft">(kind.)/.*?True: <b>(.*?)</b>', page)
    assert truths and all(truth in names and truth.lower() == folder for folder, truth in truths)
    assert not re.search(r">class \d", page)


def test_a_legend_stands_once():
    change = SideBySide("a.png", "", None, Sides(b"one", b"other"), legend=pictures.BOX_LEGEND)
    assert changes_section([change] * 3).count("A red box") == 1


def test_the_label_of_a_changed_box_is_in_the_picture_and_hidden_by_no_other():
    def label_pixels(boxes):
        drawn = np.array(pictures.drawn_on(Image.new("RGB", (64, 64)), boxes, boxes.select(boxes.classes == 0)))
        # This strip lies inside the box, clear of its outline.
        return (drawn[6:28, 6:100] == ImageColor.getrgb(pictures._RED)).all(-1).sum()

    both = Boxes(np.array([[0, 0, 40, 40]] * 2, float), np.array([0, 1]), np.array([0.9, 0.5]))
    assert label_pixels(both) == label_pixels(both.select(both.classes == 1)) > 500


def test_a_decoder_is_charted_by_kl_with_the_better_model_higher():
    eight_bits = TradeOff("8-bit blocks", 0, False, 200, 1.5, 10.0, 98.0, 0.001, True, True, Outcome.CHOSEN, 8)
    four_bits = replace(eight_bits, speedup=2.0, sqnr_db=30.0, kl=0.1, chosen=False, outcome=Outcome.INACCURATE)
    html = tried_section([eight_bits, four_bits], 8)
    labels = re.findall(r'class="label" x="(.*?)%" y="(.*?)%" dy="-13">(\d)<', html)
    places = {number: (float(x), float(y)) for x, y, number in labels}
    assert places["1"][0] < places["2"][0] and places["1"][1] < places["2"][1]
    assert "KL 0.0010" in html and "dB" not in html


@pytest.mark.parametrize("values", [[1.0, 1.0], [0.97, 2.76], [-12.0, 60.0], [1.0, 300.0]])
def test_an_axis_holds_its_values_between_a_few_ticks(values):
    axis = Axis.around(values, "", str)
    assert 2 <= len(axis.ticks) <= 8 and all(0 < axis.share(value) < 1 for value in values)


def test_the_page_gives_the_choice_that_the_summary_gave(cli, project):
    report = cli("quantize model.onnx -o q.onnx --data samples.npy --min-sqnr 5 --html p.html --json").out
    [sentence] = re.findall(r'"(Chose .*?)"', report)
    page = Path("p.html").read_text("utf-8")
    assert page.index(sentence) < page.index("</header>") < page.index("What was tried")
