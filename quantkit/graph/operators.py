"""Lists what quantkit knows of each operator. An unlisted one runs in float, and no rewrite looks through it."""

from dataclasses import dataclass, replace
from enum import Enum, auto

MICROSOFT = "com.microsoft"


class Family(Enum):
    """The family says what a node does with its weights."""

    CONVOLUTION = auto()
    TRANSPOSED_CONVOLUTION = auto()
    MATRIX = auto()
    RECURRENT = auto()
    ATTENTION = auto()
    TABLE = auto()


class Channels(Enum):
    """This says on which axis the channels of a node's outputs lie."""

    FIRST = auto()
    LAST = auto()
    AS_INPUT = auto()


class Gain(Enum):
    """This says when f(s * x) = s * f(x) for a positive scale s on each channel, so that s can cross the node."""

    ALWAYS = auto()
    ON_FEATURE_MAPS = auto()


@dataclass(frozen=True)
class Operator:
    """The properties of one operator type, which the passes and the placement of quantizers consult."""

    family: Family | None = None
    # These inputs hold its weights.
    weights: tuple[int, ...] = (1,)
    computes_on_integers: bool = False
    # Whether it is a plain form, whose float weights quantkit can take over.
    is_layer: bool = False
    # Whether every input is an activation that needs a quantizer. Otherwise only the first is.
    has_many_data_inputs: bool = False
    # Whether its later inputs are settings, although they may be floats.
    has_float_settings: bool = False
    # Whether its outputs hold only values of its first input, and so share its quantization parameters.
    moves_values: bool = False
    # Whether runtimes run it on integers between weighted nodes, and the operator that then takes its place.
    runs_quantized: bool = False
    integer_form: str | None = None
    channels: Channels | None = None
    gain: Gain | None = None
    # This names the activation function that it applies.
    curve: str | None = None
    # This input holds a norm's scale for each channel. Any bias is the next.
    scale_input: int | None = None
    reads_shape_only: bool = False
    is_random: bool = False
    # An operator of another domain may be a copy of this standard one.
    same_as: str | None = None


def microsoft(op_type: str) -> str:
    """Return the name that `op` gives to one of ONNX Runtime's own operators."""
    return f"{MICROSOFT}::{op_type}"


_KEEPS_AXES = Operator(channels=Channels.AS_INPUT)
_MOVER = Operator(moves_values=True, runs_quantized=True)
_ACTIVATION = replace(_KEEPS_AXES, runs_quantized=True)
_POOL = Operator(runs_quantized=True, channels=Channels.FIRST, gain=Gain.ON_FEATURE_MAPS)


def _integer(family: Family, slot: int = 1) -> Operator:
    """Describe an operator that is already quantized, and has its weights in this input."""
    return Operator(family, (slot,), computes_on_integers=True)


_STANDARD = {
    "Conv": Operator(Family.CONVOLUTION, is_layer=True, channels=Channels.FIRST),
    "ConvTranspose": Operator(Family.TRANSPOSED_CONVOLUTION, is_layer=True, channels=Channels.FIRST),
    **dict.fromkeys(("MatMul", "Gemm"), Operator(Family.MATRIX, is_layer=True, channels=Channels.LAST)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), Operator(Family.RECURRENT, (1, 2), is_layer=True)),
    "Gather": replace(_MOVER, family=Family.TABLE, weights=(0,), is_layer=True),
    "ConvInteger": _integer(Family.CONVOLUTION),
    "QLinearConv": _integer(Family.CONVOLUTION, 3),
    "MatMulInteger": _integer(Family.MATRIX),
    "QLinearMatMul": _integer(Family.MATRIX, 3),
    **{
        name: replace(_ACTIVATION, has_many_data_inputs=True, integer_form=f"QLinear{name}")
        for name in ("Add", "Mul", "Concat")
    },
    **{name: replace(_POOL, integer_form=f"QLinear{name}") for name in ("AveragePool", "GlobalAveragePool")},
    "MaxPool": replace(_POOL, moves_values=True),
    "GlobalMaxPool": Operator(gain=Gain.ON_FEATURE_MAPS),
    "Relu": replace(_ACTIVATION, gain=Gain.ALWAYS),
    "Clip": replace(_ACTIVATION, has_float_settings=True),
    "LeakyRelu": replace(_ACTIVATION, gain=Gain.ALWAYS, integer_form="QLinearLeakyRelu"),
    "Sigmoid": replace(_ACTIVATION, curve="sigmoid", integer_form="QLinearSigmoid"),
    "Tanh": replace(_KEEPS_AXES, curve="tanh"),
    "HardSwish": Operator(curve="hardswish"),
    "Gelu": Operator(curve="gelu"),
    **dict.fromkeys(("DepthToSpace", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"), _MOVER),
    **dict.fromkeys(("Split", "Slice"), replace(_MOVER, channels=Channels.AS_INPUT)),
    **dict.fromkeys(
        ("Pad", "Resize"),
        replace(_MOVER, channels=Channels.AS_INPUT, gain=Gain.ON_FEATURE_MAPS, has_float_settings=True),
    ),
    **dict.fromkeys(("Expand", "SpaceToDepth", "Tile"), Operator(moves_values=True)),
    "Identity": replace(_KEEPS_AXES, moves_values=True, gain=Gain.ALWAYS),
    **dict.fromkeys(("Sub", "Div", "PRelu", "HardSigmoid", "Dropout", "Cast", "ReduceMean"), _KEEPS_AXES),
    "BatchNormalization": Operator(channels=Channels.FIRST),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
        Operator(channels=Channels.LAST, scale_input=1),
    ),
    **dict.fromkeys(("Shape", "Size"), Operator(reads_shape_only=True)),
    **dict.fromkeys(
        ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"),
        Operator(is_random=True),
    ),
}
_RUNTIME_OWN = {
    "Attention": Operator(Family.ATTENTION, is_layer=True),
    "EmbedLayerNormalization": Operator(Family.TABLE, (2, 3, 4), is_layer=True),
    "FusedConv": Operator(Family.CONVOLUTION),
    **dict.fromkeys(("FusedMatMul", "FusedGemm"), Operator(Family.MATRIX)),
    "QLinearConv": _integer(Family.CONVOLUTION, 3),
    "QLinearConvTranspose": _integer(Family.TRANSPOSED_CONVOLUTION, 3),
    **dict.fromkeys(("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits"), _integer(Family.MATRIX)),
    "QGemm": _integer(Family.MATRIX, 3),
    "DynamicQuantizeLSTM": _integer(Family.RECURRENT),
    "QAttention": _integer(Family.ATTENTION),
    "FastGelu": Operator(curve="gelu"),
    **{name: Operator(same_as=name) for name in ("QuantizeLinear", "DequantizeLinear", "Gelu")},
}

# The keys are the names that `op` gives: the type, after its domain unless that is the standard one.
OPERATORS = _STANDARD | {microsoft(name): operator for name, operator in _RUNTIME_OWN.items()}
UNKNOWN = Operator()
