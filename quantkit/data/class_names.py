"""The names of classes, by which the numbers of the labels are matched to the model's."""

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
    """One a line, or `names` in YAML or JSON, as a list or by number."""
    text = read_text(path, 1 << 24)
    found: object = [line.strip() for line in text.strip().split("\n")]
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        try:
            found = yaml.load(text, yaml.BaseLoader)  # builds only strings, so a class called "no" stays one
        except (yaml.YAMLError, RecursionError) as error:
            raise QuantkitError(f"{path}: is not valid YAML: {one_line(error, 100)}.") from error
        found = found.get("names", found) if isinstance(found, dict) else found
    pairs = list(found.items() if isinstance(found, dict) else enumerate(found) if isinstance(found, list) else ())
    if not any(name for _, name in pairs) or not all(
        str(key).isdecimal() and isinstance(name, str) for key, name in pairs
    ):
        raise QuantkitError(f"{path}: holds no class names. Write one on each line, or list them under `names:`.")
    return {int(key): name for key, name in pairs}


def class_named(name: str, classes: Sequence[str]) -> int | None:
    """Letter case, spaces and underscores count only where they tell two classes apart."""
    return classes.index(name) if name in classes else _by_plain_name(tuple(classes)).get(_plain(name))


@lru_cache(4)
def _by_plain_name(classes: tuple[str, ...]) -> dict[str, int]:
    return {_plain(name): number for number, name in reversed(list(enumerate(classes))) if _plain(name)}


def _plain(name: str) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFC", name).casefold())


def model_numbers(names: Mapping[int, str], classes: Sequence[str], source: Path) -> dict[int, int]:
    """The model's number for each of the labels' numbers that it has a class for."""
    found = {number: class_named(name, classes) for number, name in names.items()}
    lacking = [names[number] for number, own in found.items() if own is None]
    if len(lacking) == len(found):
        raise QuantkitError(
            f"{source}: none of its classes, such as {lacking[0]!r}, is one of the model's, such as {classes[-1]!r}. "
            "Name them as the model does."
        )
    if lacking:
        shown = ", ".join(map(repr, lacking[:5])) + (", and others" if len(lacking) > 5 else "")
        warn(f"{source}: the model has no class called {shown}, so their labels are not counted.")
    return {number: own for number, own in found.items() if own is not None}
