"""Chat templates: in tables, in the texts that a model samples, on the page, and for Transformers.js."""

import json
import re
import sys
from html import escape
from pathlib import Path

import numpy as np
import onnx
import oracles
import pytest
from decoders import Decoder, save_configs

import quantkit
from quantkit.core.types import InputSpec
from quantkit.data.chat import Conversation, chat_template_beside
from quantkit.data.config import DataConfig
from quantkit.data.dataset import feeds, open_dataset
from quantkit.data.facts import ModelFacts
from quantkit.workloads.generation import workload
from quantkit.workloads.generation.corpus import TO_COMPARE, TO_FIT
from quantkit.workloads.generation.generator import TOKENS

# Each printable ASCII character, and one more, is a token, so that the tests can read any text back.
SYMBOLS = ["?unknown", "<s>", "</s>", "\n", *map(chr, range(32, 127)), "ó"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role[0] }}]{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
)
HELLO = [{"role": "user", "content": "Hi <b>"}, {"role": "assistant", "content": "Yes"}]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_chat_model(template=TEMPLATE, **config):
    folder = Path("lm")
    save_configs(folder, vocab_size=len(SYMBOLS), max_position_embeddings=96)
    onnx.save(Decoder(blocks=1, vocabulary=len(SYMBOLS)).model(), folder / "model.onnx")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    text = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": SYMBOLS[index], "special": True, **flags} for index in (1, 2)],
        "model": {"type": "BPE", "vocab": {each: index for index, each in enumerate(SYMBOLS)}, "merges": []},
        "decoder": {"type": "Fuse"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": text,
            "pair": [*text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    marks = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(marks | config))
    if template:
        (folder / "chat_template.jinja").write_text(template)


def save_rows(*rows):
    Path("rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def spelled(ids):
    return "".join(SYMBOLS[token] for token in np.ravel(ids))


def served(*rows, **options):
    """The texts that the model is fed for these rows."""
    save_rows(*rows)
    specs = [InputSpec("input_ids", np.dtype(np.int64), (None, None))]
    facts = ModelFacts(specs, {}, Path("lm"), {"logits": (None, None, len(SYMBOLS))})
    dataset = open_dataset(DataConfig("rows.jsonl", **options), facts)
    return [spelled(feed["input_ids"]) for _, feed in feeds(dataset.samples)]


@pytest.mark.parametrize(
    ("template", "config"),
    [
        (TEMPLATE, {"chat_template": "overridden"}),
        (None, {"chat_template": TEMPLATE}),
        (None, {"chat_template": [{"name": "rag", "template": "other"}, {"name": "default", "template": TEMPLATE}]}),
    ],
)
def test_messages_are_put_in_the_template_with_one_first_token(template, config):
    save_chat_model(template, **config)
    rows = {"id": "first", "messages": HELLO}, {"id": "second", "messages": HELLO[:1]}
    assert served(*rows) == ["<s>[u]Hi <b></s>[a]Yes</s>", "<s>[u]Hi <b></s>[a]"]


def test_prompts_are_templated_and_plain_texts_are_not():
    save_chat_model()
    assert served({"prompt": "Why", "completion": "So"}, {"prompt": "How"}) == [
        "<s>[u]Why</s>[a]So</s>",
        "<s>[u]How</s>[a]",
    ]
    assert served({"prompt": "Why"}, text_column=["prompt"]) == served({"messages": "Why"}) == ["<s>Why"]
    assert served({"turns": HELLO[:1]}, text_column=["turns"]) == ["<s>[u]Hi <b></s>[a]"]


def test_a_template_has_the_tags_filters_and_globals_of_transformers():
    source = (
        "{% for message in messages %}\n  {% generation %}{{ message.content }}{% endgeneration %}\n"
        "  {% break %}\n{% endfor %}\n{{ tools | tojson(separators=(',', ':')) }}{{ strftime_now('%Y') | length }}"
    )
    save_chat_model(source)
    template = chat_template_beside(Path("lm/tokenizer.json"))
    assert template.render(Conversation(HELLO, [{"z": "<é>", "a": 1}]), "") == 'Hi <b>[{"z":"<é>","a":1}]4'


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, HELLO, "no chat template"),
        (TEMPLATE, [{"from": "human"}], "line 1: its 'messages' is not a list of messages"),
        ("{{ raise_exception('Roles must alternate') }}", HELLO, "line 1: .* refuses it .*Roles must alternate"),
        ("{{ messages.pop() }}", HELLO, "unsafe"),
        ("{% if %}", HELLO, "not valid Jinja"),
    ],
)
def test_what_cannot_be_rendered_is_an_error(template, messages, message):
    save_chat_model(template)
    with pytest.raises(quantkit.QuantkitError, match=message):
        served({"messages": messages})


def test_a_template_without_the_extra_says_how_to_get_it(monkeypatch):
    save_chat_model()
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(quantkit.QuantkitError, match="pip install jinja2"):
        served({"messages": HELLO})


def test_a_long_conversation_is_gated_to_its_end_with_one_first_token(cli):
    save_chat_model(model_max_length=8)
    save_rows({"messages": HELLO})
    report = cli("compare lm lm --data rows.jsonl --max-kl 0.1 --json").json
    assert report["check"]["agreement"]["count"] == len("[u]Hi <b>[a]Yes") + 2


@pytest.fixture
def sampled(monkeypatch):
    """The texts that the model has sampled."""
    texts = []
    sample = workload.sampled_texts

    def watched(*arguments):
        dataset = sample(*arguments)
        texts.extend(spelled(feed[TOKENS]) for _, feed in feeds(dataset.samples))
        return dataset

    monkeypatch.setattr(workload, "sampled_texts", watched)
    return texts


def test_four_bits_are_fitted_on_chat_code_and_other_languages_and_eight_on_prose(cli, sampled):
    save_chat_model()
    cli("quantize-dynamic lm -o out --weight-only --weight-type int4 --force")
    assert sampled[0].startswith(f"<s>[u]{TO_FIT.questions[0].text}</s>[a]")
    assert TO_FIT.code[0][-40:] in sampled[1] and len(sampled) == 48
    # The tokens spell only one of the texts in other languages.
    assert [any(text[-20:] in each for each in sampled) for text in TO_FIT.languages].count(True) == 1
    sampled.clear()
    cli("quantize-dynamic lm -o out --force")
    assert len(sampled) == 48 and not any("[u]" in text for text in sampled)


def test_a_comparison_asks_other_questions_and_survives_a_broken_template(cli, sampled):
    save_chat_model()
    cli("compare lm lm")
    assert sampled[0].startswith(f"<s>[u]{TO_COMPARE.questions[0].text}</s>[a]")
    Path("lm/chat_template.jinja").write_text("{% if %}")
    assert any("not valid Jinja" in warning for warning in cli("compare lm lm --json").json["warnings"])


def greedy_answer(path, ids):
    """Decode with no cache, as a reference."""
    session = oracles.session(path)
    empty = {each.name: np.zeros((1, 1, 0, 32), "f") for each in session.get_inputs()[2:]}
    answer = []
    while len(answer) < 40 and answer[-1:] != [2]:
        row = np.array([ids + answer])
        [logits] = session.run(["logits"], empty | {"input_ids": row, "attention_mask": np.ones_like(row)})
        answer.append(int(logits[0, -1].argmax()))
    return spelled([token for token in answer if token not in (1, 2)])


def test_the_page_shows_what_each_model_answers_to_the_last_question(cli):
    save_chat_model()
    save_configs(Path("other"), vocab_size=len(SYMBOLS), max_position_embeddings=96)
    Path("other/tokenizer.json").write_bytes(Path("lm/tokenizer.json").read_bytes())
    onnx.save(Decoder(blocks=1, vocabulary=len(SYMBOLS), seed=1).model(), "other/model.onnx")
    save_rows({"messages": HELLO})
    cli("compare lm other --data rows.jsonl --max-kl 1e-6 --html page.html", code=3)
    table = Path("page.html").read_text("utf-8").partition("What each model writes")[2].partition("</table>")[0]
    cells = [re.sub("</?span[^>]*>", "", cell) for cell in re.findall("<td>(.*?)</td>", table, re.DOTALL)]
    prompt = [1, *map(SYMBOLS.index, "[u]Hi <b>"), 2, *map(SYMBOLS.index, "[a]")]
    answers = [greedy_answer(f"{folder}/model.onnx", prompt) for folder in ("lm", "other")]
    assert answers[0] != answers[1] and cells == list(map(escape, ["Hi <b>", *answers]))


def test_a_folder_for_transformers_js_has_the_template_in_its_config_and_no_score_of_floats_in_its_card(cli):
    save_chat_model()
    save_configs(Path("configs"), vocab_size=len(SYMBOLS), model_type="llama")
    Path("configs/config.json").replace("lm/config.json")
    header = "model-index:\n- name: a\n  results:\n\n  - value: 9\nlicense: mit\nbase_model: some/ancestor\n"
    Path("lm/README.md").write_text(f"---\n{header}---\n")
    cli("quantize-dynamic lm -o out --loader transformers.js --force --random 2")
    config = json.loads(Path("out/tokenizer_config.json").read_text())
    assert config["chat_template"] == TEMPLATE and config["bos_token"] == "<s>"
    assert Path("out/README.md").read_text("utf-8").startswith("---\nlicense: mit\n---\n")


def test_sentence_transformers_limit_comes_before_the_tokenizers():
    save_chat_model(model_max_length=512)
    Path("lm/sentence_bert_config.json").write_text('{"max_seq_length": 4}')
    assert served({"text": "abcdefgh"}) == ["<s>abc"]


def test_texts_for_a_cached_decoder_that_does_not_generate_are_refused_with_the_cause(cli):
    save_chat_model()
    Path("pairs.csv").write_text("text\nabc\n")
    with pytest.raises(quantkit.QuantkitError, match="do not fill the cache"):
        quantkit.compare("lm", "lm", data="pairs.csv", task="embed")
