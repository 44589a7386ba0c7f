"""What each part is really fed, on the first step and on later ones, as samples to calibrate it on."""

from collections.abc import Callable, Mapping
from typing import Any

from quantkit.core.events import track
from quantkit.core.spool import Spool
from quantkit.core.types import Feed, Runner, Sample
from quantkit.data.dataset import Dataset, feeds
from quantkit.workloads.bundle import Bundle
from quantkit.workloads.generation.generator import PROMPT, TOKENS, Generator

# Later steps add one row each. They are recorded for this many texts, unless a part runs nothing else.
_TEXTS_WITH_STEPS, _STEP_STRIDE = 8, 5
# More would only fill the disk: calibration keeps a bounded number of rows.
MOST_TEXTS = 128


class _Recorder:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.keeps = runner, True
        self._spool, self.loads = Spool(), list[Callable[[], Feed]]()

    def keep(self, feed: Feed) -> None:
        self.loads.append(self._spool.put(feed, unchanging=True))

    def run(self, feed: Feed) -> dict[str, Any]:
        if self.keeps:
            self.keep(feed)
        return self.runner.run(feed)


def part_samples(bundle: Bundle, texts: Dataset, open_float: Callable[[str], Runner]) -> dict[str, Dataset]:
    recorded: dict[str, _Recorder] = {}
    samples = texts.samples
    for chain in bundle.chains:
        recorders = {
            name: _Recorder(recorded[name].runner if name in recorded else open_float(name)) for name in chain.parts
        }
        generator = Generator(bundle, chain, recorders.__getitem__)
        for index, (_, feed) in enumerate(feeds(track(samples, "Following", len(samples)))):
            _follow(generator, recorders, feed, index < _TEXTS_WITH_STEPS)
        recorded = recorders | recorded
    return {
        name: Dataset([Sample(index, (f"step {index}",), load) for index, load in enumerate(recorder.loads)])
        for name, recorder in recorded.items()
    }


def _follow(generator: Generator, recorders: Mapping[str, _Recorder], feed: Feed, with_steps: bool) -> None:
    chain, tokens, context = generator.chain, feed[TOKENS], generator.begin(feed)
    first, later = recorders[chain.first_step], recorders[chain.later_steps]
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
