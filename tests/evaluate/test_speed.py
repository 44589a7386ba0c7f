"""A printed speed leaves out the time that other programs take, and says what was timed."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from decoders import save_language_model

from quantkit.evaluate import latency
from quantkit.report.verdict import Clock
from quantkit.runtime.providers import Runtime


class BusyMachine:
    """Two clocks that move only when a call is made."""

    def __init__(self):
        self.cpu = 0.0
        self.wall = 0.0

    def call(self, working, waiting):
        def run():
            self.cpu += working
            self.wall += working + waiting

        return run


@pytest.mark.parametrize(("clock", "speedup"), [(Clock.CPU, 1), (Clock.WALL, 3)])
def test_time_spent_waiting_for_a_core_is_no_speedup(monkeypatch, clock, speedup):
    machine = BusyMachine()
    monkeypatch.setattr(
        latency, "time", SimpleNamespace(thread_time=lambda: machine.cpu, perf_counter=lambda: machine.wall)
    )
    models = [latency.Contender([machine.call(0.01, waiting)], clock) for waiting in (0.02, 0)]
    times = latency.time_in_turns(models, runs=5, warmup=1)
    assert latency.summarise(times, [1, 1])[1].speedup == pytest.approx(speedup)


@pytest.mark.parametrize(
    ("provider", "is_fine", "clock"),
    [
        ("CPUExecutionProvider", True, Clock.CPU),
        ("CPUExecutionProvider", False, Clock.WALL),
        ("CUDAExecutionProvider", True, Clock.WALL),
    ],
)
def test_cpu_time_is_used_only_where_it_sees_the_work(monkeypatch, provider, is_fine, clock):
    monkeypatch.setattr(latency, "_has_fine_cpu_clock", lambda: is_fine)
    assert latency.clock_for(Runtime(provider=provider)) is clock


def test_a_decoders_speed_says_what_was_timed_and_stays_out_of_its_card(cli):
    save_language_model(Path("lm"))
    np.save("ids.npy", np.arange(1, 21)[None])
    speed = cli("quantize-dynamic lm -o out --eval-data ids.npy --json").json["speed"]
    assert speed["timed"] == "a prompt of 16 tokens and 3 more one at a time"
    assert "Speed" not in Path("out/README.md").read_text()
    cli("quantize lm -o out --eval-data ids.npy --min-speedup 0.001 --max-kl 0.3")
    card = Path("out/README.md").read_text()
    assert "--max-kl" in card and "--min-speedup" not in card
