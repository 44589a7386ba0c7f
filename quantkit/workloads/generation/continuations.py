"""Let the float and the quantized decoder each continue a few prompts, for a person to read."""

from collections.abc import Callable, Sequence

import numpy as np

from quantkit.core.events import track
from quantkit.data.dataset import Dataset, feeds
from quantkit.numerics.subsampling import evenly
from quantkit.report.page.content import Continuation
from quantkit.report.verdict import Sides
from quantkit.workloads.generation.corpus import TO_COMPARE
from quantkit.workloads.generation.generator import TOKENS, Generator
from quantkit.workloads.generation.prompts import Prompter, shortened

# Each token costs a step of both models. Four answers of two sentences show whether a model still makes sense.
_PROMPTS = 4
_ANSWER_TOKENS = 40
# A plain text is continued from about its first sentence.
_OPENING_TOKENS = 24
# A prompt is read in one step, which holds the logits of all its tokens.
_LONGEST_PROMPT = 512

Detokenizer = Callable[[Sequence[int]], str]


def continuations(
    generators: Sides[Generator], samples: Dataset, prompter: Prompter | None, text_of: Detokenizer
) -> list[Continuation]:
    """Return both models' greedy answers to the user's conversations, to built-in questions, or to texts' openings."""
    prompts = _questions(samples, prompter) if prompter else []
    prompts = prompts or _openings(samples, text_of)
    room = min(generators.float.longest // 2, _LONGEST_PROMPT)
    shown = []
    for text, tokens in track(prompts, "Answering", len(prompts)):
        prompt = shortened(tokens, room)
        float_answer = text_of(_greedy_answer(generators.float, prompt))
        quantized_answer = text_of(_greedy_answer(generators.quantized, prompt))
        shown.append(Continuation(text, Sides(float_answer, quantized_answer)))
    return shown


def _greedy_answer(generator: Generator, prompt: Sequence[int]) -> list[int]:
    answer: list[int] = generator.generate(generator.begin({}), np.array([prompt]), _ANSWER_TOKENS)[0].tolist()
    return answer


def _questions(samples: Dataset, prompter: Prompter) -> list[tuple[str, list[int]]]:
    """Return the text and the tokens of a few questions to a chat model. They are the user's, if there are any."""
    conversations = samples.texts.conversations if samples.texts else {}
    checked = [conversations[name].unanswered() for name in samples.names if name in conversations]
    questions = []
    for conversation in evenly(checked, _PROMPTS):
        tokens = prompter.chat(conversation)
        if tokens:
            questions.append((str(conversation.messages[-1].get("content", "")), tokens))
    return questions or prompter.questions(TO_COMPARE.questions[:_PROMPTS])


def _openings(samples: Dataset, text_of: Detokenizer) -> list[tuple[str, list[int]]]:
    """Return the text and the tokens with which a few of the samples begin."""
    beginnings = [sample for sample in samples.samples if not sample.is_continuation]
    openings = [feed[TOKENS][0, :_OPENING_TOKENS].tolist() for _, feed in feeds(evenly(beginnings, _PROMPTS))]
    return [(text_of(tokens), tokens) for tokens in openings]
