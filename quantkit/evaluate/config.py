"""The evaluation's settings say what a model is judged by."""

from dataclasses import asdict, dataclass, field

from quantkit.options.catalog import EvaluationOptions, StrPath, TaskName
from quantkit.options.declaration import picked


@dataclass(frozen=True)
class Gates:
    """The gates are the limits that a quantized model must meet. One that is not set is None."""

    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_drop: float | None = None
    max_kl: float | None = None

    def __bool__(self) -> bool:
        return any(limit is not None for limit in asdict(self).values())


@dataclass(frozen=True)
class EvaluationConfig:
    task: TaskName = "auto"
    postprocess: str | None = None
    labels: StrPath | None = None
    label_column: str | None = None
    class_names: StrPath | None = None
    vocabulary: StrPath | None = None
    metric: str | None = None
    gates: Gates = field(default_factory=Gates)

    @classmethod
    def of(cls, options: EvaluationOptions) -> "EvaluationConfig":
        return picked(cls, options, gates=picked(Gates, options))

    @property
    def needs_real_samples(self) -> bool:
        return bool(self.gates or self.labels)

    @property
    def reads_everything(self) -> bool:
        """Return whether a figure was asked for, which must use all its data and no calibration sample."""
        return bool(self.gates or self.labels or self.metric)
