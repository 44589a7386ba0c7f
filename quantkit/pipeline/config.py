"""The pipeline's config says which algorithms the user asked for, and what they go by."""

from dataclasses import dataclass
from pathlib import Path

from quantkit.evaluate.config import EvaluationConfig
from quantkit.options.catalog import Effort, Loader
from quantkit.pipeline.ranges import Ranges
from quantkit.workloads.samples import GivenSamples


@dataclass(frozen=True)
class PipelineConfig:
    """Each field that has the name of an option holds that option's value."""

    ranges: Ranges
    given: GivenSamples
    evaluation: EvaluationConfig
    # This says whether the samples fit the model, and do not only check it.
    fits: bool
    # This says whether a plan, --include or training has already decided which layers are quantized.
    has_fixed_precisions: bool = False
    skip: frozenset[str] = frozenset()
    effort: Effort = "default"
    search: bool = False
    max_float: float | None = None
    plan: Path | None = None
    loader: Loader | None = None
    # This is true for `quantize`, which chooses among the parts' schemes.
    chooses_scheme: bool = False
    min_speedup: float | None = None
    # This is --max-size, in bytes.
    max_bytes: int | None = None

    @property
    def must_outrun_float(self) -> bool:
        """Return whether a model that is slower than float fails, though no gate says so."""
        return self.chooses_scheme and self.min_speedup is None and self.max_bytes is None and self.plan is None

    @property
    def parts_must_outrun_float(self) -> bool:
        """Return whether a folder fails for one model that is slower than float, however fast the whole is."""
        allows_slower = self.max_bytes is not None or (self.min_speedup is not None and self.min_speedup < 1)
        return self.chooses_scheme and self.plan is None and not allows_slower

    @property
    def searches(self) -> bool:
        """Return whether either option asks for the mixed-precision search."""
        return self.search or self.max_float is not None
