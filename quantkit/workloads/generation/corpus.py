# ruff: noqa: RUF001
"""These short texts stand for the uses of a language model other than English prose. A model wrote them for quantkit.

Left to itself, a decoder samples little but prose. A model that is fitted on that alone loses more on everything else.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    """A question to a chat model may have a system message, which replaces the template's longer default."""

    text: str
    system: str = ""


@dataclass(frozen=True)
class Corpus:
    questions: tuple[Question, ...]
    # These are the beginnings of source files, and of texts in other languages.
    code: tuple[str, ...]
    languages: tuple[str, ...]


TO_FIT = Corpus(
    questions=(
        Question("How do I boil an egg?"),
        Question("Count the words in a file in Python.", "You write code."),
        Question("¿Por qué el cielo es azul?", "Sé breve."),
        Question("What is 15% of $240?", "You are a patient tutor."),
        Question("怎样学好数学？", "Be helpful."),
        Question("hi! i can't sleep lol, any ideas?"),
        Question("Debounce a function in JavaScript.", "Answer concisely."),
        Question("Wie pflege ich Tomaten?", "You are a gardener."),
        Question("As JSON: Mia, 31, lives in Oslo.", "Extract the data."),
        Question("Что такое облако?", "Be brief."),
        Question("Write a short email to move a meeting.", "You are an assistant."),
        Question("Quelle est la plus grande planète ?"),
    ),
    code=(
        "import os\n\nclass Cache:\n    def __init__(self, size):\n        self.",
        "#include <stdio.h>\n\nint main(int argc, char **argv) {\n    for (",
        "export async function load(url) {\n  const response = await",
        "def merge(left, right):\n    result = []\n    while left and right:\n        if",
        "SELECT c.name, SUM(o.total)\nFROM customers c\nJOIN",
        "public class Account {\n    private final",
    ),
    languages=(
        "Am frühen Morgen verließen die Fischer den Hafen, obwohl",
        "这座城市的历史可以追溯到",
        "La biblioteca del pueblo abrió sus puertas cuando",
        "Учёные давно знают, что",
        "Depuis quelques années, les habitants de la vallée",
        "日本の春は、桜の花が",
    ),
)

# A finished model is compared on these, which it was not fitted on.
TO_COMPARE = Corpus(
    questions=(
        Question("Why do leaves change colour in autumn?"),
        Question("Write a Python function that tests for a prime."),
        Question("Give me three tips for a job interview."),
        Question("¿Qué puedo cocinar con arroz?"),
    ),
    code=("def read_config(path):\n    try:\n", "fn main() {\n    let mut"),
    languages=("Nel centro della città si trova", "Het was al laat toen de laatste"),
)
