"""What a model is held against, as the options say it."""

from dataclasses import asdict, dataclass, field

from quantkit.options.catalog import EvaluationOptions, StrPath, TaskName
from quantkit.options.declaration import picked


@dataclass(frozen=True)
class Gates:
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
        """Whether a figure was asked for. That must rest on all of its data, and on none that is fitted on."""
        return bool(self.gates or self.labels or self.metric)
