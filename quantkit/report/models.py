"""These types hold what the commands that make, describe or compare models found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from quantkit.core.modes import Mode
from quantkit.options.catalog import Effort
from quantkit.report.choices import SchemeChoice, TradeOff
from quantkit.report.serialise import INLINE
from quantkit.report.verdict import Sides, Verdict

# How weights were rounded: in one pass, fitted on a search's samples, fitted on all samples, or by --effort high.
Rounding = Literal["default", "fitted", "all", "high"]


@dataclass(frozen=True)
class IntegerShare:
    """This counts a model's weighted nodes, and those of them that run on integers."""

    integer: int
    weighted: int


@dataclass(frozen=True)
class Kernel:
    """This says how the CPU provider runs a weighted node."""

    name: str
    op: str
    integer: bool
    kernel: str | None
    reason: str | None


@dataclass(frozen=True)
class PlannedNode:
    name: str
    op: str
    mode: Mode
    reason: str | None
    weighted: bool


@dataclass(frozen=True)
class Planned:
    """This describes a model's scheme, and how each of its nodes runs."""

    model: str
    output: str | None
    target: str
    format: str
    activation_type: str | None
    weight_type: str
    dry_run: bool
    # Except on a dry run, nodes that have no weights are only counted, by their reason.
    nodes: Sequence[PlannedNode]
    other_float_nodes: Mapping[str, int]


@dataclass(frozen=True)
class EffortComparison:
    """This holds the SQNR that each --effort reached on the samples held out from fitting."""

    held_out_samples: int
    default_db: float | None
    high_db: float | None
    kept: Effort


@dataclass(frozen=True)
class Budget:
    """This says how much of the MACs --max-float allowed in float, and which nodes that was spent on."""

    allowed_percent: float
    float_percent: float
    exclude: Sequence[str]


@dataclass(frozen=True)
class Repair:
    """This names the nodes that mixed precision gave more bits, and says what that gained and cost."""

    nodes: Sequence[str]
    # Both figures are measured on samples that had no part in choosing those nodes.
    before_db: float
    after_db: float
    estimated_slowdown_percent: float


@dataclass(frozen=True)
class Fitting:
    """This says what data a model was fitted on, and what each accuracy step did."""

    samples: int | None
    skipped_images: int = 0
    method: str | None = None
    effort: Effort = "default"
    # How many places each accuracy step changed.
    steps: Mapping[str, int] = field(default_factory=dict)
    # How many attentions, norms and GELUs became one operator each.
    fused: Mapping[str, int] = field(default_factory=dict)
    high_effort: EffortComparison | None = None
    budget: Budget | None = None
    repair: Repair | None = None
    search: Sequence[TradeOff] | None = None
    choice: SchemeChoice | None = None


@dataclass(frozen=True)
class WeightBytes:
    """This counts the bytes, as float32, of the matrices and filters that were float in the original."""

    total: int
    still_float: int


@dataclass(frozen=True)
class Quantized:
    plan: Planned = field(metadata=INLINE)
    fitting: Fitting = field(metadata=INLINE)
    bytes: Sides[int]
    integer_kernels: IntegerShare | None
    verdict: Verdict = field(metadata=INLINE)
    # This is set for the targets that are ONNX Runtime's own CPU kernels.
    oldest_onnxruntime: str | None = None
    weight_bytes: WeightBytes | None = None
    # The layers that find one scale for a whole batch at run time.
    batch_dependent: Sequence[str] = ()
    # In a model that was narrowed to float16, this names the nodes that stay in float32, under each reason.
    float32_nodes: Mapping[str, Sequence[str]] | None = None


@dataclass(frozen=True)
class TensorHistogram:
    tensor: str
    span: tuple[float, float]
    # The histogram covers `span`, and the tensor's quantization parameters cover `range`.
    range: tuple[float, float]
    counts: Sequence[int]


@dataclass(frozen=True)
class LayerError:
    """This holds a layer's SQNR with the error of all earlier layers, and with its own error alone."""

    name: str
    op: str
    accumulated_db: float
    own_db: float | None
    histogram: TensorHistogram | None


@dataclass(frozen=True)
class Advice:
    flags: Sequence[str]
    why: str
    # This is the command that takes the flags.
    command: str = "quantize-static"


@dataclass(frozen=True)
class Compared:
    model: str
    quantized_model: str
    bytes: Sides[int]
    integer_kernels: IntegerShare | None
    float_kernels: Sequence[Kernel]
    skipped_images: int
    verdict: Verdict = field(metadata=INLINE)
    layers: Sequence[LayerError] | None
    advice: Sequence[Advice] | None


@dataclass(frozen=True)
class Port:
    """A port is an input or an output of a model."""

    name: str
    type: str
    shape: Sequence[int | str | None] | None


@dataclass(frozen=True)
class NodeCost:
    runs_as: Kernel = field(metadata=INLINE)
    weighted: bool
    parameters: int
    macs: int | None


@dataclass(frozen=True)
class Costs:
    """This holds a model's multiply-accumulates at the input shapes `macs_at`, and each product's kernel."""

    macs: int | None
    macs_at: Mapping[str, Sequence[int]] | None
    integer_kernels: IntegerShare | None
    nodes: Sequence[NodeCost]
    # This names the target whose kernels are meant.
    kernels_of: str


@dataclass(frozen=True)
class BrokenRule:
    where: str
    rule: str


@dataclass(frozen=True)
class Fallback:
    """A fallback is a node that a device would leave to the CPU."""

    name: str
    op: str
    reason: str


@dataclass(frozen=True)
class Offload:
    """This says what a device would take of a model, by its rules. The shares are of the multiply-accumulates."""

    percent: float | None
    quantized_percent: float | None
    pieces: int
    fallbacks: Sequence[Fallback]
    # These nodes were left outside Q/DQ on purpose. An NPU runs them in float16, if it can.
    kept_in_float: Sequence[str]


@dataclass(frozen=True)
class EngineBuild:
    """This says which real builder was asked for an engine, at which input shapes, and whether it built one."""

    builder: str
    built: bool
    input_shapes: Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class InspectedModel:
    model: str
    bytes: int
    opset: int
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    operators: Mapping[str, int]
    parameters: int
    bytes_by_type: Mapping[str, int]
    quantkit_options: Mapping[str, Any] | None
    costs: Costs = field(metadata=INLINE)
    target: str | None
    violations: Sequence[BrokenRule]
    device: Offload | None
    engine: EngineBuild | None = None
    kind: str = "model"


@dataclass(frozen=True)
class InspectedFolder:
    model: str
    bytes: int
    parts: Sequence[InspectedModel]
    kind: str = "folder"


@dataclass(frozen=True)
class Change:
    before: int
    after: int


@dataclass(frozen=True)
class Preprocessed:
    model: str
    output: str | None
    opset: Change
    nodes: Change
    inputs: Mapping[str, str]
    shape_inference: Literal["symbolic", "onnx"]
    sqnr_db: float | None
    bytes: int
