"""From the data options to a model's samples."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import warn
from quantkit.core.types import Feed, Sample
from quantkit.data.annotated import Relevance
from quantkit.data.arrays import ARRAY_SUFFIXES, array_items, array_names, onnx_test_item
from quantkit.data.audio import AUDIO_SUFFIXES, AudioReader
from quantkit.data.config import DataConfig, SampleKind
from quantkit.data.discovery import find_files, holds_text
from quantkit.data.facts import ModelFacts
from quantkit.data.generated import generated_samples
from quantkit.data.images import IMAGE_SUFFIXES, ImageReader
from quantkit.data.iterables import given_feeds, iterable_items
from quantkit.data.recipe import Preprocessing
from quantkit.data.recipe_choice import choose_recipe
from quantkit.data.samples import Item, batched, limited
from quantkit.data.text import Texts, open_tokenizer, read_texts, text_items
from quantkit.data.tokenizer import Tokenizer
from quantkit.files.text import read_bytes
from quantkit.numerics.subsampling import evenly


@dataclass(frozen=True)
class Dataset:
    samples: Sequence[Sample]
    real: bool = True
    kind: SampleKind = SampleKind.ARRAYS
    recipe: Preprocessing | None = None
    files: Mapping[str, Path] = field(default_factory=dict)
    texts: Texts | None = None
    tokenizer: Tokenizer | None = None
    # Grows as unreadable images are met.
    skipped: set[Path] = field(default_factory=set)
    # The texts that are cut short, each with the tokens that are left of it. It grows as texts are read.
    cut_texts: dict[str, int] = field(default_factory=dict)
    # How many of the given samples were passed over to save time, and the word for one.
    left_out: int = 0
    unit: str = "sample"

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

    def subsample(self, count: int) -> "Dataset":
        """At most this many samples, evenly spaced."""
        kept = evenly(self.samples, count)
        dropped = len(self.names) - sum(len(sample.names) for sample in kept)
        return replace(self, samples=kept, left_out=self.left_out + dropped)

    def split(self, held_out: int, seed: int) -> tuple["Dataset", "Dataset"]:
        """The samples to fit on, and a seeded choice that is kept from them."""
        chosen = set(random.Random(seed).sample(range(len(self.samples)), held_out))
        if self.texts and self.texts.annotation_kind is Relevance:
            # A query's passages stay together, or there would be nothing to rank.
            queries = [self.texts.texts[sample.names[0]][0] for sample in self.samples]
            order = sorted(range(len(queries)), key=lambda index: random.Random(f"{seed} {queries[index]}").random())
            chosen = set(order[:held_out])
        kept, apart = (
            [sample for index, sample in enumerate(self.samples) if (index in chosen) == side] for side in (False, True)
        )
        return replace(self, samples=kept), replace(self, samples=apart)


def feeds(samples: Iterable[Sample]) -> Iterator[tuple[Sample, Feed]]:
    return ((sample, feed) for sample in samples if (feed := sample.load()) is not None)


def open_dataset(config: DataConfig, model: ModelFacts, recorded: Preprocessing | None = None) -> Dataset | None:
    """The samples that the config names, or None if it names none."""
    specs = model.specs
    if config.random is not None:
        count = min(config.random, config.limit or config.random)
        return Dataset(generated_samples(specs, count, config.seed), real=False)
    if not config.is_real:
        return None
    texts, tokenizer = None, None
    cut_texts: dict[str, int] = {}
    if config.path is None:
        items = iterable_items(given_feeds(config), specs, config.limit)
    elif file := _tokenizer_for(config.path, config, model):
        tokenizer, texts = open_tokenizer(file, specs), read_texts(config.path, config)
        items = text_items(texts, tokenizer, model, cut_texts)
    else:
        return _from_files(config.path, config, model, recorded)
    if not items:
        raise QuantkitError("The data holds no samples. Pass at least one.")
    samples = batched(limited(items, config.limit, config.seed), specs)
    kind = SampleKind.TEXTS if texts else SampleKind.ARRAYS
    return Dataset(samples, kind=kind, texts=texts, tokenizer=tokenizer, cut_texts=cut_texts)


def first_input_names(config: DataConfig) -> tuple[DataConfig, set[str]]:
    """The names of the arrays in the first sample, and a config that still yields that sample."""
    if not config.is_real:
        return config, set()
    if config.path is None:
        given = given_feeds(config)
        first = list(islice(given, 1))
        names = set(first[0]) if first and isinstance(first[0], Mapping) else set()
        return replace(config, data=chain(first, given), reader=None), names
    if config.tokenizer or not config.path.exists() or holds_text(config.path):
        return config, set()
    file = next(iter(find_files(config.path).values()), None)
    return config, array_names(file) if file else set()


def _tokenizer_for(path: Path, config: DataConfig, model: ModelFacts) -> Path | None:
    """None where the data is not text."""
    if config.tokenizer:
        return Path(config.tokenizer)
    if any(spec.dtype.kind == "f" or len(spec.shape or ()) > 2 for spec in model.specs) or not holds_text(path):
        return None
    if (found := model.beside("tokenizer.json")) is None:
        raise UsageError(
            f"{path}: holds texts, and no tokenizer.json lies beside the model. Pass it with --tokenizer. For a model "
            "that has none, such as Marian, record your program with `quantkit record`, and pass that as --data."
        )
    return found


def _from_files(path: Path, config: DataConfig, model: ModelFacts, recorded: Preprocessing | None) -> Dataset:
    files, specs = find_files(path), model.specs
    images = {name: file for name, file in files.items() if file.suffix.lower() in IMAGE_SUFFIXES and not file.is_dir()}
    clips = {name: file for name, file in files.items() if file.suffix.lower() in AUDIO_SUFFIXES and not file.is_dir()}

    def decoded(
        own: dict[str, Path], kind: SampleKind, reader: ImageReader | AudioReader, recipe: Preprocessing | None
    ) -> Dataset:
        if len(own) < len(files):
            warn(f"{path}: holds samples of several kinds; only its {len(own)} {kind.name.lower()} are used.")
        chosen = limited(
            [Item(name, partial(reader.read, file)) for name, file in own.items()], config.limit, config.seed
        )
        reader.unreadable.total = len(chosen)
        return Dataset(batched(chosen, specs), kind=kind, recipe=recipe, files=own, skipped=reader.unreadable.files)

    # Clips often lie beside the arrays that were made from them, for a model whose features quantkit does not have.
    if clips and (len(clips) == len(files) or "sampling_rate" in model.processor()[1]):
        return decoded(clips, SampleKind.CLIPS, AudioReader(model), None)
    files = {name: file for name, file in files.items() if name not in clips}
    if images and len(images) * 2 >= len(files):
        recipe = choose_recipe(config.images, model, recorded)
        return decoded(images, SampleKind.IMAGES, ImageReader(recipe, specs, model.lists_boxes), recipe)
    if images:
        warn(f"{path}: holds both images and arrays; only its arrays are used.")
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
    return Dataset(batched(limited(items, config.limit, config.seed), specs), files=files)
