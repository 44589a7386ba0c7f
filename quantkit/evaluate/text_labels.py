"""The labels that came with the texts, in terms of the model's tokens.

Not every release of tokenizers gives offsets, so a word's place is found by counting the tokens of what precedes it.
"""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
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


def word_tags(texts: Texts, tokenizer: Tokenizer, classes: Sequence[str], named: Mapping[int, str]) -> Labels:
    """`named` are the names of the labels' own numbers, if they were given."""
    sentences = {name: each for name, each in texts.annotations.items() if isinstance(each, Tagged)}
    if not classes:
        raise UsageError("Entities need the names of the model's tags. Pass them with --class-names.")
    numbers = {str(number): name for number, name in (named or dict(enumerate(classes))).items()}
    used = {tag for each in sentences.values() for tag in each.tags}
    if unnamed := {tag for tag in used if tag.isdecimal()} - numbers.keys():
        raise QuantkitError(f"{texts.path}: the tag {min(unnamed)} has no name. Pass its tags with --class-names.")
    if not named and used & numbers.keys():
        note("The tags' numbers are read as the model's own. If the data numbers them otherwise, pass --class-names.")
    kinds = [{kind for tag in tags for _, _, kind in entities([numbers.get(tag, tag)])} for tags in (used, classes)]
    if lacking := kinds[0] - kinds[1]:
        warn(f"{texts.path}: the model has no tag for {', '.join(sorted(lacking)[:5])}, so it cannot find those.")

    @cache
    def read(name: str) -> WordTags:
        words, end = sentences[name].words, tokenizer.count(*sentences[name].texts)
        starts = [tokenizer.count(" ".join(words[:place])) for place in range(len(words))]
        if starts and starts[-1] >= end:
            warn(_CUT_SHORT.format(tokenizer.longest))
        return WordTags(
            [numbers.get(tag, tag) for tag in sentences[name].tags], [each for each in starts if each < end]
        )

    return read


def true_answers(texts: Texts, tokenizer: Tokenizer) -> Labels:
    questions = {name: each for name, each in texts.annotations.items() if isinstance(each, Question)}
    may_abstain = not all(each.answers for each in questions.values())

    def read(name: str) -> TrueAnswers:
        question, context = questions[name].texts
        first = tokenizer.count(question, "a") - (tokenizer.count("a") - tokenizer.count(""))
        words = [each.span() for each in re.finditer(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|\S", context)]
        if len(tokenizer.encode([question, context])["ids"]) >= tokenizer.longest:
            warn(_CUT_SHORT.format(tokenizer.longest))

        def word_of(token: int) -> tuple[int, int]:
            place = bisect_right(words, token, key=lambda word: tokenizer.count(question, context[: word[1]]))
            return words[min(place, len(words) - 1)]

        tokens = range(first, tokenizer.count(question, context) if words else first)
        return TrueAnswers(
            questions[name].answers,
            tokens,
            lambda start, end: context[word_of(start)[0] : word_of(end)[1]],
            may_abstain,
        )

    return read
