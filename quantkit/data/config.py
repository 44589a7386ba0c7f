"""These options say where the samples come from, and how they are prepared."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import Enum, auto
from os import PathLike
from pathlib import Path
from typing import Any

from quantkit.core.errors import UsageError
from quantkit.options.catalog import (
    Color,
    DataOptions,
    DataSource,
    Interpolation,
    Layout,
    PadSide,
    Preset,
    Resize,
    Shapes,
    StrPath,
    TaskName,
)
from quantkit.options.declaration import picked


class SampleKind(Enum):
    IMAGES = auto()
    CLIPS = auto()
    TEXTS = auto()
    ARRAYS = auto()
    RECORDED = auto()
    # The float model wrote these texts itself.
    SAMPLED = auto()


@dataclass(frozen=True)
class ImageConfig:
    """These are the flags for image preprocessing. What is None is left to the preset, or to the model's files."""

    preset: Preset | None = None
    size: tuple[int, ...] | None = None
    resize: Resize | None = None
    pad_side: PadSide | None = None
    pad_value: float | None = None
    interpolation: Interpolation | None = None
    scale: tuple[float, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    layout: Layout | None = None
    color: Color | None = None

    def given(self) -> dict[str, Any]:
        """Return the flags that were set, by name."""
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class DataConfig:
    """These are the options that choose the samples and say how to read them."""

    # At most one of these three gives the samples.
    data: DataSource | None = None
    random: int | None = None
    reader: str | None = None
    limit: int | None = None
    seed: int = 0
    input_shape: Shapes = field(default_factory=dict)
    tokenizer: StrPath | None = None
    text_column: Sequence[str] = ()
    label_column: str | None = None
    # Retrieval reads a table's two texts as a query and its passage.
    task: TaskName = "auto"
    images: ImageConfig = field(default_factory=ImageConfig)

    @classmethod
    def of(cls, options: DataOptions) -> "DataConfig":
        """Build the config from a command's options, which may name at most one source of samples."""
        sources = [key for key in ("data", "random", "reader") if key in options]
        if len(sources) > 1:
            raise UsageError(f"--{sources[0]} and --{sources[1]} both give the samples. Pass one of them.")
        return picked(cls, options, images=picked(ImageConfig, options))

    @property
    def is_real(self) -> bool:
        """Return whether the samples come from the user, and are not random."""
        return self.data is not None or self.reader is not None

    @property
    def is_given(self) -> bool:
        return self.is_real or self.random is not None

    @property
    def path(self) -> Path | None:
        """Return the data's path, or None if the data is a Python iterable or is not given."""
        return Path(self.data) if isinstance(self.data, str | PathLike) else None

    def require_samples(self, also: str = "") -> None:
        """Raise a usage error if no samples are given. `also` adds a command's own source to the message."""
        if not self.is_given:
            raise UsageError(f"No samples were given. Pass --data PATH{also}, --reader FILE.py:FUNCTION or --random N.")
