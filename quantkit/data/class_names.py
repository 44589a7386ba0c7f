"""This module reads the names of classes, by which the labels' class numbers are matched to the model's."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import yaml

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.events import warn
from quantkit.files.text import read_text


def read_class_names(path: Path) -> dict[int, str]:
    """Return the class names by number. The file has one on each line, or a list or a mapping in YAML or JSON."""
    text = read_text(path, 1 << 24)
    content: object = [line.strip() for line in text.strip().split("\n")]
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        try:
            # This loader builds only strings, so a class called "no" does not become False.
            content = yaml.load(text, yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise QuantkitError(f"{path}: is not valid YAML: {one_line(error, 100)}.") from error
        if isinstance(content, dict):
            # Ultralytics' dataset files keep the classes under `names`.
            content = content.get("names", content)
    pairs = []
    if isinstance(content, dict):
        pairs = list(content.items())
    elif isinstance(content, list):
        pairs = list(enumerate(content))
    has_names = any(name for _, name in pairs)
    is_well_formed = all(str(key).isdecimal() and isinstance(name, str) for key, name in pairs)
    if not has_names or not is_well_formed:
        raise QuantkitError(f"{path}: holds no class names. Write one on each line, or list them under `names:`.")
    return {int(key): name for key, name in pairs}


def class_named(name: str, classes: Sequence[str]) -> int | None:
    """Return a class's number, or None. Without an exact match, letter case, spaces and underscores are ignored."""
    if name in classes:
        return classes.index(name)
    return _by_plain_name(tuple(classes)).get(_plain(name))


@lru_cache(4)
def _by_plain_name(classes: tuple[str, ...]) -> dict[str, int]:
    """Map each normalised name to the first class that has it."""
    numbers: dict[str, int] = {}
    for number, name in enumerate(classes):
        plain = _plain(name)
        if plain:
            numbers.setdefault(plain, number)
    return numbers


def _plain(name: str) -> str:
    """Normalise a name by removing letter case, spaces and underscores."""
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFC", name).casefold())


def model_numbers(names: Mapping[int, str], classes: Sequence[str], source: Path) -> dict[int, int]:
    """Map the labels' class numbers to the model's, by name. Warn of the classes that the model lacks."""
    found = {number: class_named(name, classes) for number, name in names.items()}
    lacking = [names[number] for number, model_number in found.items() if model_number is None]
    if len(lacking) == len(found):
        raise QuantkitError(
            f"{source}: none of its classes, such as {lacking[0]!r}, is one of the model's, such as {classes[-1]!r}. "
            "Name them as the model does."
        )
    if lacking:
        shown = ", ".join(map(repr, lacking[:5])) + (", and others" if len(lacking) > 5 else "")
        warn(f"{source}: the model has no class called {shown}, so their labels are not counted.")
    return {number: model_number for number, model_number in found.items() if model_number is not None}
