"""This module opens the data that the options name, as a sequence of samples for a model."""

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
from quantkit.data.generated import generated_samples, is_cache
from quantkit.data.images import IMAGE_SUFFIXES, ImageReader
from quantkit.data.iterables import given_feeds, iterable_items
from quantkit.data.preprocessing import Preprocessing
from quantkit.data.preprocessing_choice import choose_preprocessing
from quantkit.data.samples import Item, batched, limited
from quantkit.data.text import Texts, open_tokenizer, read_texts, text_items
from quantkit.data.tokenizer import Tokenizer
from quantkit.files.text import read_bytes
from quantkit.numerics.subsampling import evenly


@dataclass(frozen=True)
class Dataset:
    """A dataset holds batches that are loaded on demand, and says where they came from."""

    samples: Sequence[Sample]
    # This is False for random inputs.
    real: bool = True
    kind: SampleKind = SampleKind.ARRAYS
    # Only images have preprocessing.
    preprocessing: Preprocessing | None = None
    files: Mapping[str, Path] = field(default_factory=dict)
    texts: Texts | None = None
    tokenizer: Tokenizer | None = None
    # This set grows as unreadable files are met.
    skipped: set[Path] = field(default_factory=set)
    # This maps the name of each truncated text to the number of tokens that are left. It grows as texts are read.
    cut_texts: dict[str, int] = field(default_factory=dict)
    # This many of the given samples were passed over to save time. Messages call one sample a `unit`.
    left_out: int = 0
    unit: str = "sample"

    @property
    def count(self) -> int:
        """Return how many single samples the batches hold, less the files that turned out to be unreadable."""
        return sum(1 for name in self.names if self.files.get(name) not in self.skipped)

    @property
    def names(self) -> list[str]:
        return [name for sample in self.samples for name in sample.names]

    def digest(self) -> str:
        """Return a hash of the samples' contents."""
        digest = hashlib.sha256()
        if self.preprocessing:
            # Hashing an image's file is far quicker than decoding it.
            for name in self.names:
                digest.update(read_bytes(self.files[name]))
            return digest.hexdigest()
        for _, feed in feeds(self.samples):
            for array in feed.values():
                # The bytes of an array of objects are addresses, which differ from run to run.
                digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
        return digest.hexdigest()

    def subsample(self, count: int) -> "Dataset":
        """Keep at most `count` batches, evenly spaced, and count the samples that are left out."""
        kept = evenly(self.samples, count)
        dropped = len(self.names) - sum(len(sample.names) for sample in kept)
        return replace(self, samples=kept, left_out=self.left_out + dropped)

    def split(self, held_out: int, seed: int) -> tuple["Dataset", "Dataset"]:
        """Hold out a seeded choice of `held_out` batches. Return the batches to calibrate on, and then those."""
        indices = range(len(self.samples))
        chosen = set(random.Random(seed).sample(indices, held_out))
        if self.texts and self.texts.annotation_kind is Relevance:
            # A query's passages stay together, or there would be nothing to rank. So the query seeds the sort key.
            queries = [self.texts.texts[sample.names[0]][0] for sample in self.samples]
            order = sorted(indices, key=lambda index: random.Random(f"{seed} {queries[index]}").random())
            chosen = set(order[:held_out])
        calibration = [sample for index, sample in enumerate(self.samples) if index not in chosen]
        validation = [sample for index, sample in enumerate(self.samples) if index in chosen]
        return replace(self, samples=calibration), replace(self, samples=validation)


def feeds(samples: Iterable[Sample]) -> Iterator[tuple[Sample, Feed]]:
    """Load the samples one at a time, and yield each readable one with its feed."""
    for sample in samples:
        feed = sample.load()
        if feed is not None:
            yield sample, feed


def feed_digest(feed: Feed) -> bytes:
    """Return a hash of a feed of numbers, by which a repeated one is known."""
    digest = hashlib.sha256()
    for name, array in sorted(feed.items()):
        digest.update(repr((name, array.dtype, array.shape)).encode())
        digest.update(array.tobytes())
    return digest.digest()


def open_dataset(config: DataConfig, model: ModelFacts, recorded: Preprocessing | None = None) -> Dataset | None:
    """Return the samples that the config names, or None if it names none.

    `recorded` is the image preprocessing that a calibration file stores, if one is in use.
    """
    specs = model.specs
    if config.random is not None:
        count = min(config.random, config.limit or config.random)
        return Dataset(generated_samples(specs, count, config.seed), real=False)
    if not config.is_real:
        return None
    texts = None
    tokenizer = None
    cut_texts: dict[str, int] = {}
    if config.path is None:
        items = iterable_items(given_feeds(config), specs, config.limit)
    elif tokenizer_file := _tokenizer_for(config.path, config, model):
        tokenizer = open_tokenizer(tokenizer_file, model)
        texts = read_texts(config.path, config, tokenizer_file, model.predicts_tokens)
        if texts.conversations:
            tokenizer = tokenizer.unmarked
        items = text_items(texts, tokenizer, model, cut_texts)
    else:
        return _from_files(config.path, config, model, recorded)
    if not items:
        raise QuantkitError("The data holds no samples. Pass at least one.")
    samples = batched(limited(items, config.limit, config.seed), specs)
    kind = SampleKind.TEXTS if texts else SampleKind.ARRAYS
    return Dataset(samples, kind=kind, texts=texts, tokenizer=tokenizer, cut_texts=cut_texts)


def first_input_names(config: DataConfig) -> tuple[DataConfig, set[str]]:
    """Peek at the first sample. Return a config that still yields it, and the names of its arrays."""
    if not config.is_real:
        return config, set()
    if config.path is None:
        given = given_feeds(config)
        first = list(islice(given, 1))
        names = set(first[0]) if first and isinstance(first[0], Mapping) else set()
        # An iterable can be read only once, so the sample that was taken is put back in front.
        return replace(config, data=chain(first, given), reader=None), names
    if config.tokenizer or not config.path.exists() or holds_text(config.path):
        return config, set()
    file = next(iter(find_files(config.path).values()), None)
    names = array_names(file) if file else set()
    return config, names


def _tokenizer_for(path: Path, config: DataConfig, model: ModelFacts) -> Path | None:
    """Return the tokenizer's file, or None if the data is not text."""
    cache = next((spec.name for spec in model.specs if is_cache(spec.name)), None)
    takes_ids = any(spec.name == "input_ids" for spec in model.specs)
    if cache and takes_ids and holds_text(path):
        raise UsageError(
            f"{path}: holds texts, which do not fill the cache {cache!r} unless the model generates text. Leave --task "
            "out, or export the model without its past, as `--task feature-extraction` does for embeddings."
        )
    if config.tokenizer:
        return Path(config.tokenizer)
    takes_only_tokens = all(spec.dtype.kind != "f" and len(spec.shape or ()) <= 2 for spec in model.specs)
    if not takes_only_tokens or not holds_text(path):
        return None
    found = model.beside("tokenizer.json")
    if found is None:
        raise UsageError(
            f"{path}: holds texts, and no tokenizer.json lies beside the model. Pass it with --tokenizer. For a model "
            "that has none, such as Marian, record your program with `quantkit record`, and pass that as --data."
        )
    return found


def _from_files(path: Path, config: DataConfig, model: ModelFacts, recorded: Preprocessing | None) -> Dataset:
    """Open a file, a folder or a list of files. Where it mixes audio, images and arrays, one kind is chosen."""
    files = find_files(path)
    specs = model.specs
    images = _with_suffix(files, IMAGE_SUFFIXES)
    clips = _with_suffix(files, AUDIO_SUFFIXES)

    def decoded_dataset(
        used: dict[str, Path], kind: SampleKind, reader: ImageReader | AudioReader, preprocessing: Preprocessing | None
    ) -> Dataset:
        if len(used) < len(files):
            warn(f"{path}: holds samples of several kinds; only its {len(used)} {kind.name.lower()} are used.")
        items = [Item(name, partial(reader.read, file)) for name, file in used.items()]
        chosen = limited(items, config.limit, config.seed)
        reader.unreadable.total = len(chosen)
        samples = batched(chosen, specs)
        return Dataset(samples, kind=kind, preprocessing=preprocessing, files=used, skipped=reader.unreadable.files)

    # Clips often lie beside the arrays that were made from them, for a model whose features quantkit does not have.
    if clips and (len(clips) == len(files) or "sampling_rate" in model.processor()[1]):
        return decoded_dataset(clips, SampleKind.CLIPS, AudioReader(model), None)
    files = {name: file for name, file in files.items() if name not in clips}
    if images and len(images) * 2 >= len(files):
        preprocessing = choose_preprocessing(config.images, model, recorded)
        reader = ImageReader(preprocessing, specs, model.lists_boxes)
        return decoded_dataset(images, SampleKind.IMAGES, reader, preprocessing)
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


def _with_suffix(files: Mapping[str, Path], suffixes: Sequence[str]) -> dict[str, Path]:
    return {name: file for name, file in files.items() if file.suffix.lower() in suffixes and not file.is_dir()}
