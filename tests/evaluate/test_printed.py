"""Two outputs are compared by words, against a naive edit distance and against what a reader would say."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.evaluate.printed import likeness_of


def naive_distance(wanted, got):
    row = list(range(len(got) + 1))
    for index, word in enumerate(wanted, 1):
        previous, row = row, [index]
        for column, other in enumerate(got):
            row.append(min(previous[column] + (word != other), previous[column + 1] + 1, row[-1] + 1))
    return row[-1]


WORDS = st.lists(st.sampled_from(["cat", "dog", "7", "8", "0.25", "0.75"]), max_size=12)


@settings(max_examples=60)
@given(WORDS.filter(len), WORDS)
def test_agreement_is_one_less_the_edit_distance(wanted, got):
    expected = 100 * (1 - naive_distance(wanted, got) / max(len(wanted), len(got)))
    assert likeness_of(" ".join(wanted), "\n".join(got)).agreement_percent == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reference", "other", "percent"),
    [
        ("cat 0.981", "cat 0.975", 100),
        ("cat 0.98 dog 0.003", "cat 0.97 dog 0.009", 100),
        ("cat 0.98", "cat 0.80", 50),
        ("class 558", "class 559", 50),
        ("It is class 558.\n", "It is class 559.\n", 75),
        ("[310. 12.]", "[311. 12.]", 100),
        ('{"a":[0.501,0.25]}', '{"a":[0.499,-0.25]}', 100 * 2 / 3),
        ("1.00e-05 2e-05", "1.01e-05 4e-05", 50),
        ("10.0.0.1 at 1.20.1", "10.0.0.2 at 1.21.1", 100 / 3),
        ("0.5 1e+999", "nan 1e+999", 50),
        ("Hello, world.", "Hello world", 100),
        ("正品促销", "正晶促销", 75),
        ("ok ✓", "ok ✗", 50),
        ("", "", None),
        ("\0a", "\0b", None),
    ],
)
def test_what_counts_as_the_same_word(reference, other, percent):
    assert likeness_of(reference, other).agreement_percent == pytest.approx(percent)


@pytest.mark.parametrize("printed", [str, lambda vector: json.dumps(vector.tolist())])
def test_an_embedding_agrees_with_a_close_one_and_not_with_another(printed):
    vector, noise = np.random.default_rng(0).standard_normal((2, 900)) / 30
    assert likeness_of(printed(vector), printed(vector + 0.02 * noise)).agreement_percent == 100
    rough = likeness_of(printed(vector), printed(vector + 0.14 * noise))
    assert 85 < rough.agreement_percent < 95 and rough.cosines.least == pytest.approx(0.99, abs=0.002)
    assert likeness_of(printed(vector), printed(noise)).agreement_percent < 30


def test_a_long_output_stays_in_step_after_a_lost_and_an_added_line():
    lines = [f"item{index} is{index % 7} {index}" for index in range(2500)]
    changed = [*lines[:10], *lines[11:1500], "one more line", *lines[1500:]]
    likeness = likeness_of("\n".join(lines), "\n".join(changed))
    assert likeness.agreement_percent == pytest.approx(100 * (1 - 6 / 7500))
    assert [(line.line, line.float, line.other) for line in likeness.diff] == [
        (11, "item10 is3 10", None),
        (1501, None, "one more line"),
    ]


def test_the_diff_leads_with_changed_words_and_shows_where_a_long_line_parts():
    start = "word " * 50
    likeness = likeness_of(f"cat 0.91\n{start}dog {start}\n", f"cat 0.92\n{start}fox {start}\n")
    long, slight = likeness.diff
    assert (long.line, slight.line, slight.other) == (2, 1, "cat 0.92")
    assert "word dog word" in long.float and "word fox word" in long.other and len(long.other) <= 60
