"""What each part is really fed, on the first step and on later ones, as samples to calibrate it on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from quantkit.core.events import track
from quantkit.core.spool import Spool
from quantkit.core.types import Feed, Runner, Sample
from quantkit.data.dataset import Dataset, feeds
from quantkit.workloads.bundle import Bundle
from quantkit.workloads.generation.chains import Chain
from quantkit.workloads.generation.generator import PROMPT, TOKENS, Generator

# Later steps add one row each. They are kept for this many texts, unless a part runs nothing else.
_TEXTS_WITH_STEPS, _STEP_STRIDE = 8, 5


class _Keeper:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.keeps = runner, True
        self._spool, self.loads = Spool(), list[Callable[[], Feed]]()

    def keep(self, feed: Feed) -> None:
        self.loads.append(self._spool.put(feed, unchanging=True))

    def run(self, feed: Feed) -> dict[str, Any]:
        if self.keeps:
            self.keep(feed)
        return self.runner.run(feed)


def follow_texts(
    bundle: Bundle, chains: Sequence[Chain], texts: Dataset, open_float: Callable[[str], Runner]
) -> dict[str, Dataset]:
    kept: dict[str, _Keeper] = {}
    samples = texts.samples
    stride = -(-len(samples) // _TEXTS_WITH_STEPS)
    for chain in chains:
        keepers = {name: _Keeper(kept[name].runner if name in kept else open_float(name)) for name in chain.parts}
        generator = Generator(bundle, chain, keepers.__getitem__)
        for index, (_, feed) in enumerate(feeds(track(samples, "Following", len(samples)))):
            _follow(generator, keepers, feed, index % stride == 0)
        kept = keepers | kept
    return {
        name: Dataset([Sample(index, (f"step {index}",), load) for index, load in enumerate(keeper.loads)])
        for name, keeper in kept.items()
    }


def _follow(generator: Generator, keepers: Mapping[str, _Keeper], feed: Feed, with_steps: bool) -> None:
    chain, tokens, context = generator.chain, feed[TOKENS], generator.begin(feed)
    first, later = keepers[chain.first_step], keepers[chain.later_steps]
    needs_all_steps = later is not first or generator.decoder.takes_one_token
    if not generator.decoder.takes_one_token:
        first.keep(generator.decoder.feed(context, tokens))
    if not (with_steps or needs_all_steps):
        return
    start = int(feed[PROMPT]) if chain.encoder or needs_all_steps else tokens.shape[1] - 1
    first.keeps = False
    generator.step(context, tokens[:, :start])
    for index in range(start, min(tokens.shape[1], start + 64)):
        later.keeps = needs_all_steps or (index - start) % _STEP_STRIDE == 0
        generator.step(context, tokens[:, index : index + 1])
