"""A precision says how one node computes, and a reason says why it may not do so as asked."""

from dataclasses import dataclass, replace
from enum import Enum

from quantkit.core.modes import Mode
from quantkit.numerics.formats import INT8, UINT8, UINT16, Granularity, TensorFormat


@dataclass(frozen=True)
class Precision:
    """A precision is a mode of computing, with the formats of the tensors that the mode quantizes."""

    mode: Mode
    activations: TensorFormat | None = None
    weights: TensorFormat | None = None

    def stored(self) -> "Precision":
        """Return the precision of a float kernel that reads the same weights, or 8-bit ones in place of blocks."""
        if self.weights is None or self.weights.granularity is Granularity.BLOCK:
            return Precision(Mode.STORED, None, TensorFormat(INT8, Granularity.CHANNEL, symmetric=True))
        return Precision(Mode.STORED, None, self.weights)

    def in_8_bit_blocks(self) -> "Precision":
        """Return this block-wise precision with weights of 8 bits."""
        assert self.weights is not None
        return replace(self, weights=replace(self.weights, type=INT8))

    def dynamic(self, per_token: bool = False) -> "Precision":
        """Return the precision of an integer kernel whose input is quantized at run time."""
        granularity = Granularity.TOKEN if per_token else Granularity.TENSOR
        # The runtime's fast kernels take unsigned activations.
        return Precision(Mode.DYNAMIC, TensorFormat(UINT8, granularity), self.stored().weights)


IN_FLOAT = Precision(Mode.FLOAT)
IN_FLOAT16 = Precision(Mode.FLOAT16)
SIXTEEN_BITS = TensorFormat(UINT16)


class Reason(Enum):
    """Each value says why a node runs as it does, in the words that the report gives."""

    EXCLUDED = "excluded by --exclude"
    NOT_INCLUDED = "not matched by --include"
    OTHER_TYPE = "not among --op-types"
    BUDGET = "chosen by --max-float"
    REPAIR = "repaired, because its rounding cost the output most"
    PLAN = "chosen by a search or a saved plan"
    SLOW_DYNAMIC_CONVOLUTION = "ConvInteger is slower than float; --op-types Conv asks for it"
    THIN_STEM = "with so few channels it is slower on integers; --op-types Conv asks for them"
    NARROW_GROUPS = "with so few channels in a group it is slower on integers; --op-types Conv asks for them"
    PARTIAL_BLOCKS = "the model's depthwise widths make it slower on integers; --op-types Conv asks for them"
    TOKENS = "its input is scaled at run time, which suits tokens of very different sizes"
    MINOR = "it does little of this model's work"
    SENSITIVE = "it keeps 8 bits, because it loses most at 4 for its size"
    ALREADY_QUANTIZED = "it is already quantized"
    NO_WEIGHTS = "it has no weights"
    OTHER_WEIGHTS = "its weights are not float32 constants"
    NON_FINITE_WEIGHTS = "its weights are not all finite"
    DECODES = "it decodes the model's predictions"
    FRAGILE = "it feeds a Log, a root or a division, which 8 bits cannot carry"
    ANGLE = "it computes angles for Sin or Cos, which 8 bits cannot carry"
    OFFSET = "its features lie far from zero, and only quantize-static can measure how far"
    ROUTER = "it chooses among experts, where a small error changes the choice"
    DECIDES_A_LENGTH = "it decides a length, which is rounded to whole frames"
    NEVER_VARIED = "it depends on an input that never varied in the samples"
    TABLE = "it is an embedding table"
    PATCH_EMBEDDING = "a patch embedding, which is cheap and would lose most if its output were quantized"
    NO_BLOCK_KERNEL = "it has no block-wise kernel"
    PADDED_BLOCKS = "{target} misreads rows that do not fill an even number of blocks"
    SHORT_BLOCK = "{target} misreads rows that do not fill whole blocks; another --block-size may fit"
    TIED = "its weights are tied to another kind of node"
    NO_KERNEL = "{target} has no integer kernel for it"
    NO_KERNEL_AT_RANK = "{target} has no integer kernel for it at this rank"
    NO_FP8_KERNEL = "{target} has no fp8 kernel for so large a window"
    WEIGHTS_FIRST = "its weights are its first operand"
    COMPUTED_BIAS = "its bias is computed"
    UNUSUAL_SETTINGS = "the integer kernel lacks some of its settings"
    ONLY_DYNAMIC = "its only integer kernel is dynamic"
    UNSEEN = "no range is known for its input or output"
    UNBOUNDED = "its input or output held non-finite or enormous values"
    FUSED = "the quantizer before it already clips to its range"
    IN_KERNEL = "the kernel before it computes it"
    RESIDUAL = "its skip branch is quantized, so that it fuses"
    ATTENTION = "both of its inputs are quantized, so that attention fuses"
    ENCLOSED = "{target} runs it inside Q/DQ"
    AFTER_LAST_LAYER = "it follows the last weighted node"
    BETWEEN_FLOATS = "it lies between float nodes"
    # These say why a node of a float16 model stays in float32.
    NO_FLOAT16_FORM = "its operator has no float16 form, or the types of its tensors are unknown"
    CONTROL_FLOW = "an If, Loop or Scan hands its values on in float32"
    GIVEN_IN_FLOAT32 = "the float16 model that was given computes it in float32"
    DRAWS_NUMBERS = "it draws random numbers"
    LARGE_CONSTANT = "it meets a constant that is too large for float16, such as a mask's"
    TINY_CONSTANT = "it has a constant that is too small for float16, such as an epsilon"
    NEEDS_DIGITS = "it works on angles, indices or coordinates, which need more digits"
    STEEP = "it is part of a norm, or of another root, division or logarithm"
    UNBOUNDED_SUM = "it is a sum or an exponential, which may overflow"
    RESIDUAL_STREAM = "it adds up the residual stream, which grows from layer to layer"
    RAW_FEATURES = "its features lie far from zero, where float16 is too coarse"
    LARGE_VALUES = "its values were measured near or past float16's largest"
    TINY_VALUES = "its values were measured below float16's smallest"
    PREPARES_INPUTS = "it prepares inputs, masks or positions for the layers"
    DECODES_OUTPUTS = "it turns the last layers' results into the outputs"
    SAVES_CASTS = "it lies among float32 nodes, where float16 would only add Casts"

    def text(self, target: str) -> str:
        return self.value.format(target=target)
