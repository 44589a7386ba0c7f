"""Every kind of workload has this interface, so that nothing outside this package asks which kind it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakValueDictionary

import onnx_ir as ir

from quantkit.core.types import Feed, Outputs, Runner
from quantkit.data.config import DataConfig
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.preprocessing import Preprocessing
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.evaluator import Evaluator
from quantkit.evaluate.runners import open_runner
from quantkit.graph.load import Source
from quantkit.graph.nodes import name_of
from quantkit.options.catalog import Shapes
from quantkit.passes.fusion.trials import Trial
from quantkit.passes.prepare.to_float32 import compute_in_float32
from quantkit.report.page.content import Continuation
from quantkit.report.verdict import Check, PartAccuracy
from quantkit.runtime.handover import MOST_COPIED
from quantkit.runtime.providers import CPU, Runtime
from quantkit.runtime.session import Session
from quantkit.workloads.bundle import Bundle
from quantkit.workloads.trials import generated_trials

# Such a function opens a part, by its name, as the float or the quantized model.
OpenPart = Callable[[str], Runner]


@dataclass(frozen=True)
class Phase:
    """A phase is a piece of work that `bench` times by itself, such as reading a prompt or decoding."""

    # The name is None where a run has only one phase.
    name: str | None
    # There is one call for each sample.
    calls: Sequence[Callable[[], object]]
    # A call gets through this many samples or tokens.
    count: int
    batch: int
    # Where a call is one run of one part, these are its inputs.
    feed: Feed | None = None


@dataclass(frozen=True)
class Harness:
    """A harness tries out a variant of one part. `run` takes that variant and an input, and returns what counts."""

    inputs: Sequence[Feed]
    run: Callable[[Runner, Feed], Outputs]


class Workload(ABC):
    """A workload runs a model's parts as they are really used.

    A sample is one whole use of the model, such as an image or a text. A feed is what one part gets in one run.
    """

    # This is true if its layers are fitted on samples under every scheme, however few of its weights that concerns.
    is_always_fitted: ClassVar[bool] = False
    # This is true if the SQNR of its outputs on real samples says how good the model is.
    is_judged_by_sqnr: ClassVar[bool] = True
    # This is true if it adds inputs that no sample holds, such as a decoder's cache and positions.
    derives_inputs: ClassVar[bool] = False
    # This is true if it shows its outputs as text, and so uses a tokenizer even where the samples are no texts.
    detokenizes: ClassVar[bool] = False
    # This is true if the shapes of its tensors follow from those of its inputs, as an NPU needs.
    has_static_shapes: ClassVar[bool] = True
    # This is true if one feed shows where the time of a whole use goes.
    is_one_run: ClassVar[bool] = True
    # This is true if its outputs come back as its inputs, so that errors add up over time.
    feeds_back = False
    # These are the default numbers of timed runs and of warm-up runs.
    bench_runs: ClassVar[tuple[int, int]] = (50, 5)

    def __init__(self, bundle: Bundle, runtime: Runtime, data: DataConfig) -> None:
        self.bundle = bundle
        self.runtime = runtime
        self.data = data
        self._loaded: WeakValueDictionary[str, Runner] = WeakValueDictionary()

    @property
    def entry(self) -> Source:
        """Return the part that samples are fed to."""
        return next(iter(self.bundle.parts.values()))

    @property
    def has_real_samples(self) -> bool:
        """Return whether there are samples that stand for real use, be they the user's or the model's own."""
        return self.data.is_real

    def require_samples(self, also: str = "") -> None:
        """Refuse to go on with no samples at all. `also` adds a command's own source to the message."""
        if not self.has_real_samples:
            self.data.require_samples(also)

    def uses_seed(self, has_evaluation_data: bool) -> bool:
        """Return whether any samples are drawn from the user's at random, or generated."""
        generates = not self.data.is_real and (self.is_always_fitted or not has_evaluation_data)
        return bool(self.data.limit or self.data.random or generates)

    def open_float(self, name: str) -> Runner:
        """Open a session of the named part as it was loaded, before any quantization."""
        part = self.bundle.parts[name]
        model = part.model
        if self.runtime.provider == CPU and 2 * _float16_bytes(model) > MOST_COPIED:
            # This provider computes in float32 in any case, and would hold the widened weights in memory.
            model = model.clone()
            compute_in_float32(model)
        runner = open_runner(model, self.runtime, part.label)
        self._loaded[name] = runner
        return runner

    def loaded_float(self, name: str) -> Runner:
        """Return a session of a float part that is still in use, so that its weights are not loaded twice."""
        return self._loaded.get(name) or self.open_float(name)

    def runner(self, open_part: OpenPart) -> Runner:
        """Return the usual way in which the parts take a sample from end to end."""
        return self.runners(open_part)[0]

    def signal_outputs(self, part: str) -> list[str]:
        """Return the outputs of a part whose error is an error of the model."""
        return [name_of(value) for value in self.bundle.parts[part].model.graph.outputs]

    def harness(self, part: str, samples: Dataset, fed: Dataset, count: int) -> Harness:
        """Return a harness with at most `count` inputs, taken from `samples` or from what the part is `fed` in them."""
        names = self.signal_outputs(part)

        def run(runner: Runner, feed: Feed) -> Outputs:
            outputs = runner.run(feed)
            return {name: outputs[name] for name in names}

        return Harness([feed for _, feed in feeds(fed.subsample(count).samples)], run)

    @abstractmethod
    def runners(self, open_part: OpenPart) -> list[Runner]:
        """Return each way in which the parts take a sample from end to end. The first is the usual one."""

    @abstractmethod
    def open_samples(self, data: DataConfig, preprocessing: Preprocessing | None = None) -> Dataset | None:
        """Open the samples that the user gave, without reading them."""

    def affordable(self, samples: Dataset) -> Dataset:
        """Return as many of the user's samples as are read where no gate asks for all."""
        return samples

    def affordable_to_fit(self, samples: Dataset) -> Dataset:
        """Return as many of the user's samples as are fitted on."""
        return self.affordable(samples)

    def completed(self, samples: Dataset, open_part: OpenPart, in_full: bool = False) -> Dataset:
        """Add all that a runner needs to follow the user's samples. Long ones are cut short, unless `in_full`."""
        return samples

    def completed_again(self, samples: Dataset, done: Dataset, open_part: OpenPart) -> Dataset:
        """Complete these samples, which come from the same data as those that are `done`, and may be among them."""
        return self.completed(samples, open_part)

    def continuations(self, open_quantized: OpenPart, samples: Dataset) -> list[Continuation]:
        """Return what the float and the quantized model write after a few prompts, if they write anything."""
        return []

    def completing_part(self) -> str | None:
        """Return the part, if any, that `completed` runs once for each sample, on the feed that calibrates it."""
        return None

    def sampling_part(self) -> str | None:
        """Return the part, if any, that reads every token of its synthetic samples while it writes them."""
        return None

    @abstractmethod
    def synthetic_samples(
        self, open_part: OpenPart, shapes: Shapes, to_fit: bool, varied: bool = False
    ) -> tuple[Dataset | None, Dataset]:
        """Make samples where there is no data. Return those to fit on, if any, and those to check on.

        With `varied`, those to fit on cover more kinds of input, at some cost to the most usual kind.
        """

    def timed_feeds(self, samples: Dataset) -> list[Feed]:
        """Return a few of these samples that run every part between them."""
        return [next(feeds(samples.samples))[1]]

    def shortened(self, feed: Feed) -> Feed:
        """Return a feed that runs the same parts with less work, if it can be cut."""
        return feed

    def stress_feeds(self, part: str) -> Iterator[Feed]:
        """Generate alternative inputs that drive a part about as far as any could, if that can be done."""
        return iter(())

    def trials(self, part: str) -> Iterator[Trial]:
        """Generate awkward inputs, on which a rewrite of this part must compute what the part does."""
        return generated_trials(self.bundle.parts[part].model)

    @abstractmethod
    def part_feeds(self, samples: Dataset, open_part: OpenPart) -> dict[str, Dataset]:
        """Return what each part is fed while these samples run."""

    @abstractmethod
    def evaluator(self, samples: Dataset, config: EvaluationConfig) -> Evaluator:
        """Return an evaluator on these samples. It fails before any work if a gate could never be measured."""

    def part_accuracies(self, check: Check, samples: Dataset, open_part: OpenPart) -> dict[str, PartAccuracy]:
        """Return each part's own accuracy, given the check of the whole on these real samples."""
        return dict.fromkeys(self.bundle.parts, PartAccuracy("with the others", check.task))

    @abstractmethod
    def phases(self, open_part: Callable[[str], Session], samples: Dataset | None, batch: int | None) -> list[Phase]:
        """Return the work that `bench` times, on some of these samples or on generated ones."""


def _float16_bytes(model: ir.Model) -> int:
    """Return the total size of a model's float16 weights."""
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None and tensor.dtype == ir.DataType.FLOAT16)
