"""From the data options to a model's samples."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path

from quantkit.core.declaration import declared, flag_of
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import warn
from quantkit.core.hooks import user_callable, user_code
from quantkit.core.ledger import watching_user_code
from quantkit.core.options import DataOptions, ImageOptions
from quantkit.core.text import read_bytes
from quantkit.core.types import Feed, Sample
from quantkit.data.arrays import ARRAY_SUFFIXES, array_items, onnx_test_item
from quantkit.data.audio import AUDIO_SUFFIXES, AudioReader
from quantkit.data.discovery import find_files, holds_text
from quantkit.data.facts import ModelFacts
from quantkit.data.generated import generated_samples
from quantkit.data.images import IMAGE_SUFFIXES, ImageReader
from quantkit.data.iterables import iterable_items
from quantkit.data.recipe import Recipe
from quantkit.data.recipe_choice import choose_recipe
from quantkit.data.samples import Item, batched, limited
from quantkit.data.text import Texts, read_texts, text_items


@dataclass(frozen=True)
class Dataset:
    samples: Sequence[Sample]
    real: bool = True
    recipe: Recipe | None = None
    files: Mapping[str, Path] = field(default_factory=dict)
    texts: Texts | None = None
    # Grows as unreadable images are met.
    skipped: set[Path] = field(default_factory=set)

    @property
    def count(self) -> int:
        """How many samples there are, less the images that turned out to be unreadable."""
        return sum(self.files.get(name) not in self.skipped for sample in self.samples for name in sample.names)

    @property
    def names(self) -> list[str]:
        return [name for sample in self.samples for name in sample.names]

    def digest(self) -> str:
        """A hash of what the samples hold."""
        digest = hashlib.sha256()
        if self.recipe:  # hashing an image is far quicker than decoding it
            for name in self.names:
                digest.update(read_bytes(self.files[name]))
        else:
            for array in (array for _, feed in feeds(self.samples) for array in feed.values()):
                digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
        return digest.hexdigest()

    def spread(self, count: int) -> "Dataset":
        """At most this many samples, evenly spaced."""
        total = len(self.samples)
        kept = min(count, total)
        return replace(self, samples=[self.samples[index * total // kept] for index in range(kept)])

    def split(self, held_out: int, seed: int) -> tuple["Dataset", "Dataset"]:
        """The samples to fit on, and a seeded choice that is kept from them."""
        chosen = set(random.Random(seed).sample(range(len(self.samples)), held_out))
        kept, apart = (
            [sample for index, sample in enumerate(self.samples) if (index in chosen) == side] for side in (False, True)
        )
        return replace(self, samples=kept), replace(self, samples=apart)


def feeds(samples: Iterable[Sample]) -> Iterator[tuple[Sample, Feed]]:
    return ((sample, feed) for sample in samples if (feed := sample.load()) is not None)


def open_dataset(options: DataOptions, model: ModelFacts, recorded: Recipe | None = None) -> Dataset | None:
    """The samples that the options name, or None if they name none."""
    sources = [key for key in ("data", "random", "reader") if key in options]
    if len(sources) > 1:
        raise UsageError(f"--{sources[0]} and --{sources[1]} both give the samples. Pass one of them.")
    if not sources:
        return None
    specs, limit, seed = model.specs, options.get("limit"), options.get("seed", 0)
    if "random" in options:
        return Dataset(generated_samples(specs, min(options["random"], limit or options["random"]), seed), real=False)
    source, texts = options.get("data"), None
    if "reader" in options:
        function = user_callable(options["reader"])
        with user_code(options["reader"]):
            items = iterable_items(function(), specs, limit)
    elif not isinstance(source, str | PathLike):
        with watching_user_code():
            items = iterable_items(source, specs, limit)
    elif tokenizer := _tokenizer_for(Path(source), options, model):
        texts = read_texts(Path(source), options)
        items = text_items(texts, tokenizer, specs)
    else:
        return _from_files(Path(source), options, model, recorded)
    if not items:
        raise QuantkitError("The data holds no samples. Pass at least one.")
    return Dataset(batched(limited(items, limit, seed), specs), texts=texts)


def _tokenizer_for(path: Path, options: DataOptions, model: ModelFacts) -> Path | None:
    """None where the data is not text."""
    if "tokenizer" in options:
        return Path(options["tokenizer"])
    if any(spec.dtype.kind == "f" or len(spec.shape or ()) > 2 for spec in model.specs) or not holds_text(path):
        return None
    if (found := model.beside("tokenizer.json")) is None:
        raise UsageError(f"{path}: holds texts, and no tokenizer.json lies beside the model. Pass it with --tokenizer.")
    return found


def _from_files(path: Path, options: DataOptions, model: ModelFacts, recorded: Recipe | None) -> Dataset:
    files, specs = find_files(path), model.specs
    images = {name: file for name, file in files.items() if file.suffix.lower() in IMAGE_SUFFIXES and not file.is_dir()}
    limit, seed = options.get("limit"), options.get("seed", 0)
    clips = {name: file for name, file in files.items() if file.suffix.lower() in AUDIO_SUFFIXES and not file.is_dir()}

    def decoded(own: dict[str, Path], noun: str, reader: ImageReader | AudioReader, recipe: Recipe | None) -> Dataset:
        if len(own) < len(files):
            warn(f"{path}: holds samples of several kinds; only its {len(own)} {noun} are used.")
        chosen = limited([Item(name, partial(reader.read, file)) for name, file in own.items()], limit, seed)
        reader.unreadable.total = len(chosen)
        return Dataset(batched(chosen, specs), recipe=recipe, files=own, skipped=reader.unreadable.files)

    # Clips often lie beside the arrays that were made from them, for a model whose features quantkit does not have.
    if clips and (len(clips) == len(files) or "sampling_rate" in model.settings("preprocessor_config.json")):
        return decoded(clips, "clips", AudioReader(model), None)
    files = {name: file for name, file in files.items() if name not in clips}
    if images and len(images) * 2 >= len(files):
        recipe = choose_recipe(options, model, recorded)
        return decoded(images, "images", ImageReader(recipe, specs), recipe)
    if images:
        warn(f"{path}: holds both images and arrays; only its arrays are used.")
    if ignored := [flag_of(key) for key in declared(ImageOptions) if key in options and files]:
        warn(f"{path}: arrays are fed as they are, so {', '.join(ignored)} has no effect on them.")
    items: list[Item] = []
    for name, file in files.items():
        if file.is_dir():
            items.append(onnx_test_item(file, name, specs))
        elif file.suffix.lower() in ARRAY_SUFFIXES:
            items += array_items(file, name, specs, alone=len(files) == 1)
    if not items:
        raise QuantkitError(
            f"{path}: holds no images, audio, .npy or .npz samples, or test_data_set folders. Check the path."
        )
    return Dataset(batched(limited(items, limit, seed), specs), files=files)
