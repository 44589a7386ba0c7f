"""Collect what each part is really fed, on the first step and on later ones, as samples to calibrate it on."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from quantkit.core.events import track
from quantkit.core.types import Array, Feed, Sample
from quantkit.data.dataset import Dataset, feeds
from quantkit.files.spool import Spool
from quantkit.workloads.bundle import Bundle
from quantkit.workloads.chains import Chain
from quantkit.workloads.generation.decoder import Context
from quantkit.workloads.generation.generator import PROMPT, STATES, TOKENS, Generator, encoder_feed
from quantkit.workloads.workload import OpenPart

# A later step gives only one row of activations for a whole run, so at most this many are taken from each text.
_MOST_STEPS = 64


def follow_texts(bundle: Bundle, chains: Sequence[Chain], texts: Dataset, open_float: OpenPart) -> dict[str, Dataset]:
    """Run the float parts along each text, and return the feeds of each part, which are stored on disk."""
    spool = Spool()
    loads: dict[str, list[Callable[[], Feed]]] = defaultdict(list)
    generators = [Generator(bundle, chain, open_float) for chain in chains]
    for _, sample in feeds(track(texts.samples, "Collecting each model's inputs", len(texts.samples))):
        fed: dict[str, list[Feed]] = {}
        prompted: list[Context] = []
        for generator in generators:
            # A part that two chains share keeps the feeds from the first.
            fed = _feeds_of(generator, sample, prompted) | fed
        for name, part_feeds in fed.items():
            loads[name] += [spool.put(feed, unchanging=True) for feed in part_feeds]
    datasets = {}
    for name, part_loads in loads.items():
        datasets[name] = Dataset([Sample(index, (f"step {index}",), load) for index, load in enumerate(part_loads)])
    return datasets


def _feeds_of(generator: Generator, sample: Feed, prompted: list[Context]) -> dict[str, list[Feed]]:
    """Return the feeds that each part of a chain gets for one text.

    `prompted` holds the contexts in which earlier chains have read the text's prompt, and gains this chain's.
    """
    chain = generator.chain
    tokens = sample[TOKENS]
    first = generator.decoders[chain.first_step]
    later = generator.decoders[chain.later_steps]
    fed: dict[str, list[Feed]] = defaultdict(list)
    if chain.encoder:
        fed[chain.encoder].append(encoder_feed(sample))
    context = generator.begin(sample, states=sample.get(STATES))
    if not first.takes_one_token:
        fed[chain.first_step].append(first.feed(context, tokens))
    # Where later steps run the very nodes that the first does, the whole text has shown them all.
    if first.takes_one_token or later is not first or later.has_branches:
        start = int(sample[PROMPT])
        rest = tokens[:, start : start + _MOST_STEPS]
        if prompted and later.can_go_on_from(prompted[0]):
            context = prompted[0].fork()
        else:
            generator.step(context, tokens[:, :start])
            prompted.append(context.fork())
        if rest.size and not later.takes_one_token and generator.takes_pieces(context, rest):
            fed[chain.later_steps].append(later.feed(context, rest))
        else:
            fed[chain.later_steps] += _one_by_one(generator, context, rest)
    return fed


def _one_by_one(generator: Generator, context: Context, tokens: Array) -> list[Feed]:
    """Advance the context by one token at a time, and return the feed of each step."""
    later = generator.decoders[generator.chain.later_steps]
    steps = []
    for column in tokens.T:
        steps.append(later.feed(context, column[:, None]))
        generator.step(context, column[:, None])
    return steps
