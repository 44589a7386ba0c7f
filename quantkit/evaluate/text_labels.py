"""This module expresses the labels that came with the texts in terms of the model's tokens.

Not every release of tokenizers gives offsets, so a word's place is found by counting the tokens of what precedes it.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, warn
from quantkit.data.annotated import Question, Tagged
from quantkit.data.text import Texts
from quantkit.data.tokenizer import Tokenizer
from quantkit.evaluate.comparison import Labels
from quantkit.evaluate.tasks.answer import TrueAnswers
from quantkit.evaluate.tasks.tag import WordTags, entities

_CUT_SHORT = "Some texts are longer than the model's {} tokens. Both models miss what lies past that."
# A word is one Chinese or Japanese character, a run of other letters and digits, or one mark.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|\S")


def word_tags(texts: Texts, tokenizer: Tokenizer, classes: Sequence[str], label_names: Mapping[int, str]) -> Labels:
    """Return a reader of each sentence's true tags, and of the token at which each word starts.

    `classes` are the model's tags. `label_names` names the numbers that the data uses, if --class-names gave them.
    """
    sentences = {name: sentence for name, sentence in texts.annotations.items() if isinstance(sentence, Tagged)}
    if not classes:
        raise UsageError("Entities need the names of the model's tags. Pass them with --class-names.")
    names_by_number = label_names or dict(enumerate(classes))
    tag_names = {str(number): name for number, name in names_by_number.items()}
    used: set[str] = set()
    for sentence in sentences.values():
        used.update(sentence.tags)
    if unnamed := {tag for tag in used if tag.isdecimal()} - tag_names.keys():
        raise QuantkitError(f"{texts.path}: the tag {min(unnamed)} has no name. Pass its tags with --class-names.")
    if not label_names and used & tag_names.keys():
        note("The tags' numbers are read as the model's own. If the data numbers them otherwise, pass --class-names.")
    if lacking := _entity_types(used, tag_names) - _entity_types(classes, tag_names):
        warn(f"{texts.path}: the model has no tag for {', '.join(sorted(lacking)[:5])}, so it cannot find those.")

    @cache
    def read(name: str) -> WordTags:
        sentence = sentences[name]
        token_count = tokenizer.count(*sentence.texts)
        starts = [tokenizer.count(" ".join(sentence.words[:place])) for place in range(len(sentence.words))]
        if starts and starts[-1] >= token_count:
            warn(_CUT_SHORT.format(tokenizer.longest))
        tags = [tag_names.get(tag, tag) for tag in sentence.tags]
        return WordTags(tags, [start for start in starts if start < token_count])

    return read


def _entity_types(tags: Iterable[str], tag_names: Mapping[str, str]) -> set[str]:
    """Return the types of entity that the tags mark, such as PER for B-PER."""
    types = set()
    for tag in tags:
        for _, _, entity_type in entities([tag_names.get(tag, tag)]):
            types.add(entity_type)
    return types


def true_answers(texts: Texts, tokenizer: Tokenizer) -> Labels:
    """Return a reader of each question's true answers, with the means to turn a span of tokens into text."""
    questions = {name: question for name, question in texts.annotations.items() if isinstance(question, Question)}
    may_abstain = not all(question.answers for question in questions.values())

    def read(name: str) -> TrueAnswers:
        question, context = questions[name].texts
        # The context starts where a context of one letter ends, less the tokens of that letter.
        letter_tokens = tokenizer.count("a") - tokenizer.count("")
        first_token = tokenizer.count(question, "a") - letter_tokens
        words = [match.span() for match in _WORD.finditer(context)]
        if len(tokenizer.encode([question, context])["ids"]) >= tokenizer.longest:
            warn(_CUT_SHORT.format(tokenizer.longest))

        def word_of(token: int) -> tuple[int, int]:
            """Return where the word that holds a token starts and ends, in characters."""
            place = bisect_right(words, token, key=lambda word: tokenizer.count(question, context[: word[1]]))
            return words[min(place, len(words) - 1)]

        def text_of(start: int, end: int) -> str:
            return context[word_of(start)[0] : word_of(end)[1]]

        end_token = tokenizer.count(question, context) if words else first_token
        return TrueAnswers(questions[name].answers, range(first_token, end_token), text_of, may_abstain)

    return read
