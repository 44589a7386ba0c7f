"""Turn the built-in texts into a lone decoder's tokens, in its chat template if it has one."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path

from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn
from quantkit.data.chat import ChatTemplate, Conversation, chat_template_beside
from quantkit.data.tokenizer import Tokenizer
from quantkit.workloads.generation.corpus import Corpus, Question

# A prompt that is too long keeps this many of its first tokens, on which attention rests, and then its end.
_KEPT_HEAD = 4


class Prompter:
    """A prompter writes prompts for one decoder. It leaves out any text that the decoder's tokens cannot spell."""

    def __init__(self, tokenizer_file: Path, vocabulary: int | None) -> None:
        self._tokenizer = Tokenizer(tokenizer_file).unlimited
        self._vocabulary = vocabulary
        self._template = _usable_template(tokenizer_file)

    def openings(self, corpus: Corpus) -> list[list[int]]:
        """Return beginnings for the model to go on from. Their kinds take turns, so that a few of them cover all."""
        questions = [tokens for _, tokens in self.questions(corpus.questions)]
        # Questions take two turns in four.
        kinds = (questions[::2], self._plain(corpus.code), questions[1::2], self._plain(corpus.languages))
        return [tokens for tokens in chain.from_iterable(zip_longest(*kinds)) if tokens]

    def questions(self, questions: Iterable[Question]) -> list[tuple[str, list[int]]]:
        """Return each question with the prompt that asks it. A model with no chat template gets none."""
        prompts = [(question.text, self._asking(question)) for question in questions]
        return [(text, tokens) for text, tokens in prompts if tokens]

    def chat(self, conversation: Conversation) -> list[int]:
        """Return a conversation's tokens, or none if there is no template or it refuses the conversation."""
        if self._template:
            with suppress(QuantkitError):
                return self._tokens(self._template.render(conversation, "a prompt"), self._tokenizer.unmarked)
        return []

    def _asking(self, question: Question) -> list[int]:
        if not self._template or not self._tokenizer.can_spell(question.text):
            return []
        tokens = self.chat(Conversation.of(system=question.system, user=question.text))
        # Some templates take no system message.
        return tokens or self.chat(Conversation.of(user=question.text))

    def _plain(self, texts: Iterable[str]) -> list[list[int]]:
        return [self._tokens(text, self._tokenizer, is_open=True) for text in filter(self._tokenizer.can_spell, texts)]

    def _tokens(self, text: str, tokenizer: Tokenizer, is_open: bool = False) -> list[int]:
        """Return a text's tokens, or none if the model lacks one of them. An open text gets no closing token."""
        tokens: list[int] = tokenizer.encode([text])["ids"].tolist()
        if self._vocabulary and max(tokens, default=0) >= self._vocabulary:
            return []
        return tokens[: tokenizer.count(text)] if is_open else tokens


def _usable_template(tokenizer_file: Path) -> ChatTemplate | None:
    """Return the model's chat template, or warn if it cannot ask a simple question. A model can do without one."""
    try:
        template = chat_template_beside(tokenizer_file)
        if template:
            template.render(Conversation.of(user="Hello"), "A user's message")
    except QuantkitError as error:
        warn(f"No conversation is made up for this model. {error}")
        return None
    return template


def shortened(prompt: Sequence[int], most: int) -> list[int]:
    """Cut a prompt to `most` tokens. The cut is made near the start, where a template has its long preamble."""
    if len(prompt) <= most:
        return list(prompt)
    head = min(_KEPT_HEAD, most // 2)
    tail = most - head
    return [*prompt[:head], *prompt[len(prompt) - tail :]]
