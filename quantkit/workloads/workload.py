"""How a model is used. Nothing outside this package asks which kind of workload it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from quantkit.core.types import Feed, Outputs, Runner
from quantkit.data.config import DataConfig
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.recipe import Preprocessing
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.evaluator import Evaluator
from quantkit.evaluate.runners import open_runner
from quantkit.graph.load import Source
from quantkit.graph.nodes import name_of
from quantkit.options.catalog import Shapes
from quantkit.passes.fusion.trials import Trial
from quantkit.passes.prepare.to_float32 import compute_in_float32
from quantkit.runtime.handover import MOST_COPIED
from quantkit.runtime.providers import CPU, Runtime
from quantkit.runtime.session import Session
from quantkit.workloads.bundle import Bundle
from quantkit.workloads.trials import generated_trials

# Opens a part, by its name, as the float or the quantized model.
OpenPart = Callable[[str], Runner]


@dataclass(frozen=True)
class Phase:
    """A stretch of work that `bench` times."""

    # None where a run is all of one piece.
    name: str | None
    # One for each sample.
    calls: Sequence[Callable[[], object]]
    # The samples or the tokens that a call gets through.
    count: int
    batch: int
    # Where a call is one run of one part, its inputs.
    feed: Feed | None = None


@dataclass(frozen=True)
class Harness:
    """Where a stand-in for one part is tried: some inputs, and how it gives the outputs that count from one."""

    inputs: Sequence[Feed]
    run: Callable[[Runner, Feed], Outputs]


class Workload(ABC):
    """A sample is one whole use of the model, such as an image or a text. A feed is what one part gets in one run."""

    # Whether it can make samples that are as good as real ones.
    samples_itself: ClassVar[bool] = False
    # Whether its tensors keep the shapes of its inputs, as an NPU needs.
    has_static_shapes: ClassVar[bool] = True
    # Whether one feed shows where the time of a whole run goes.
    is_one_run: ClassVar[bool] = True
    # Whether its outputs come back as its inputs, so that errors add up over time.
    feeds_back = False
    # Timed runs and warm-up runs.
    bench_runs: ClassVar[tuple[int, int]] = (50, 5)

    def __init__(self, bundle: Bundle, runtime: Runtime, data: DataConfig) -> None:
        self.bundle = bundle
        self.runtime = runtime
        self.data = data

    @property
    def entry(self) -> Source:
        """The part that samples are fed to."""
        return next(iter(self.bundle.parts.values()))

    def open_float(self, name: str) -> Runner:
        part = self.bundle.parts[name]
        model = part.model
        if self.runtime.provider == CPU and 2 * _float16_bytes(model) > MOST_COPIED:
            # This provider computes in float32 in any case, and would hold the widened weights in memory.
            compute_in_float32(model := model.clone())
        return open_runner(model, self.runtime, part.label)

    def runner(self, open_part: OpenPart) -> Runner:
        return self.runners(open_part)[0]

    def signal_outputs(self, part: str) -> list[str]:
        """The outputs of a part whose error is an error of the model."""
        return [name_of(value) for value in self.bundle.parts[part].model.graph.outputs]

    def harness(self, part: str, samples: Dataset, fed: Dataset, count: int) -> Harness:
        """A few of the samples, or of what the part is fed in them."""
        names = self.signal_outputs(part)

        def run(runner: Runner, feed: Feed) -> Outputs:
            outputs = runner.run(feed)
            return {name: outputs[name] for name in names}

        return Harness([feed for _, feed in feeds(fed.subsample(count).samples)], run)

    @abstractmethod
    def runners(self, open_part: OpenPart) -> list[Runner]:
        """Each way in which the parts take a sample from end to end. The first is the usual one."""

    @abstractmethod
    def open_samples(self, data: DataConfig, recipe: Preprocessing | None = None) -> Dataset | None:
        """The samples that the user gave, unread."""

    def affordable(self, samples: Dataset) -> Dataset:
        """Return as many of the user's samples as are read where no gate asks for all."""
        return samples

    def completed(self, samples: Dataset, open_part: OpenPart, in_full: bool = False) -> Dataset:
        """Add all that a runner needs to follow the user's samples. Long ones are cut short, unless `in_full`."""
        return samples

    @abstractmethod
    def synthetic_samples(self, open_part: OpenPart, shapes: Shapes, to_fit: bool) -> tuple[Dataset | None, Dataset]:
        """For want of data: any samples to fit on, and some to check on."""

    def stress_feeds(self, part: str) -> Iterator[Feed]:
        """Generate alternative inputs that drive a part about as far as any could, if that can be done."""
        return iter(())

    def trials(self, part: str) -> Iterator[Trial]:
        """Generate awkward inputs, on which a rewrite of this part must compute what the part does."""
        return generated_trials(self.bundle.parts[part].model)

    @abstractmethod
    def part_feeds(self, samples: Dataset, open_part: OpenPart) -> dict[str, Dataset]:
        """What each part is fed while these samples run."""

    @abstractmethod
    def evaluator(self, samples: Dataset, config: EvaluationConfig) -> Evaluator:
        """Fails now, before any work, if a gate could never be measured."""

    @abstractmethod
    def phases(self, open_part: Callable[[str], Session], samples: Dataset | None, batch: int | None) -> list[Phase]:
        """What is timed, on some of these samples or on generated ones."""


def _float16_bytes(model: ir.Model) -> int:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None and tensor.dtype == ir.DataType.FLOAT16)
