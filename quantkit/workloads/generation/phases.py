"""Timing models that generate text: reading a prompt at once, and then decoding a token at a time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from quantkit.core.errors import UsageError
from quantkit.core.options import BenchOptions
from quantkit.data.dataset import feeds, open_dataset
from quantkit.evaluate.kernels import integer_share, kernel_census
from quantkit.evaluate.latency import summarise, time_in_turns
from quantkit.report.timings import Footprint, Timed
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import CPU, Runtime
from quantkit.runtime.session import Session
from quantkit.workloads.bundle import Bundle
from quantkit.workloads.generation.decoder import Context
from quantkit.workloads.generation.generator import Generator
from quantkit.workloads.generation.texts import stand_in
from quantkit.workloads.generation.workload import text_facts

_PROMPT_TOKENS, _DECODED_TOKENS = 96, 16
# Each run is many steps.
TEXT_RUNS, TEXT_WARMUP = 10, 1


def time_generators(
    bundles: Sequence[Bundle], runtime: Runtime, runs: int, warmup: int, options: BenchOptions
) -> list[Timed]:
    """The rows of every model's prompt, and then those of its decoding."""
    if options.keys() & {"batch_size", "profile"}:
        raise UsageError("--batch-size and --profile are not available for a model that generates text. Drop them.")
    footprints, phases = zip(*(_prepare(bundle, runtime, options) for bundle in bundles), strict=True)
    rows: list[Timed] = []
    for phase in ("prompt", "decoding"):
        times = time_in_turns([[each[phase][0]] for each in phases], runs, warmup)
        timings = summarise(times, [each[phase][1] for each in phases])
        rows += map(Timed, (replace(each, phase=phase) for each in footprints), timings)
    return rows


def _prepare(
    bundle: Bundle, runtime: Runtime, options: BenchOptions
) -> tuple[Footprint, dict[str, tuple[Callable[[], object], int]]]:
    """For each phase, a call and the tokens that it gets through."""
    chain, start = bundle.chains[0], time.perf_counter()
    parts = {name: bundle.parts[name] for name in chain.parts}
    sessions = {
        name: Session(part.path, runtime, part.label) if part.path else open_session(part.model, runtime, part.label)
        for name, part in parts.items()
    }
    load_ms, generator = 1000 * (time.perf_counter() - start), Generator(bundle, chain, sessions.__getitem__)
    facts = text_facts(bundle, options)
    length = min(_PROMPT_TOKENS, generator.longest - _DECODED_TOKENS)
    ids = np.arange(length)[None] % (generator.decoder.vocabulary or 2)
    given = open_dataset(options, facts)
    feed = next(feeds(given.samples))[1] if given else stand_in(facts, ids, np.random.default_rng(0), 0)
    prompt = generator.prompt(generator.begin(feed)) if chain.encoder else feed["input_ids"][:, :length]

    def read_prompt() -> Context:
        context = generator.begin(feed)
        generator.step(context, prompt)
        return context

    read = read_prompt()

    def decode() -> None:
        context = replace(read, cache=dict(read.cache))
        for _ in range(_DECODED_TOKENS):
            generator.step(context, prompt[:, -1:])

    census = (
        [entry for part in parts.values() for entry in kernel_census(part.model, part.label)]
        if runtime.provider == CPU
        else None
    )
    fallen = [session.nodes_on_cpu() for session in sessions.values()]
    footprint = Footprint(
        bundle.label,
        runtime.threads,
        1,
        sum(part.size for part in parts.values()),
        load_ms,
        None,
        None if census is None else integer_share(census),
        None if None in fallen else sum(filter(None, fallen)),
        None,
    )
    # An encoder's prompt is its input, in the positions that it turns that into.
    tokens = read.encoded["encoder_hidden_states"].shape[1] if chain.encoder else prompt.size
    return footprint, {"prompt": (read_prompt, tokens), "decoding": (decode, _DECODED_TOKENS)}
