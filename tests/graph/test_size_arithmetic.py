"""Each rule for the arithmetic on sizes, and for the rarer operators' shapes, gives what the runtime computes."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from nets import FLOAT, INT64, Net
from onnx import helper, numpy_helper

from quantkit.graph.symbolic.inference import infer_facts, key_of
from quantkit.graph.symbolic.sizes import Unknown, evaluate


def length(net):
    return net.Shape("x", start=1, end=2)


def through_float(net, kind, *more):
    width = net.Cast(net.Shape("x", start=2), to=FLOAT)
    return net.Cast(net.Mul(net.op(kind, net.Div(width, 2.5), *more), 100.0), to=INT64)


CONTENTS = {
    "size": lambda net: net.Size("x"),
    "filled": lambda net: net.ConstantOfShape([2], value=numpy_helper.from_array(np.int64([7]))),
    "product": lambda net: net.ReduceProd(net.Shape("x")),
    "largest": lambda net: net.ReduceMax([3, 9, 4]),
    "range": lambda net: net.Range(7, 0, -3),
    "min": lambda net: net.Min(length(net), [4]),
    "max": lambda net: net.Max(length(net), [4]),
    "mod": lambda net: net.Mod(net.Neg(length(net)), [4]),
    "inexact division": lambda net: net.Div(length(net), [2]),
    "negative division": lambda net: net.Div(net.Sub([2], length(net)), [2]),
    "expand's test for -1": lambda net: net.Where(net.Equal(net.Shape("x"), [-1]), [1], net.Shape("x")),
    "floor": lambda net: through_float(net, "Floor"),
    "ceil": lambda net: through_float(net, "Ceil"),
    "root": lambda net: through_float(net, "Sqrt"),
}
SHAPES = {
    "flatten": lambda net: net.Flatten("x", axis=2),
    "even split": lambda net: net.Split("x", axis=2, num_outputs=2, outputs=2)[1],
    "pad": lambda net: net.Pad("x", [1, 2], "", [1]),
    "reduce all": lambda net: net.ReduceSum("x"),
    "reduce one": lambda net: net.ReduceSum("x", [1], keepdims=0),
    "strided range": lambda net: net.Range(1, net.Squeeze(length(net)), 3),
    "gemm": lambda net: net.Gemm(net.Flatten("x", axis=2), net.weights(5, 6), transB=1),
    "conv": lambda net: net.Conv(net.Transpose("x", perm=[0, 2, 1]), net.weights(4, 6, 1)),
}
UNKNOWABLE = {
    "a length against a number": lambda net: net.Equal(length(net), [4]),
    "an order of lengths": lambda net: net.Less(length(net), [4]),
    "a length as a float": lambda net: net.Cast(length(net), to=FLOAT),
}


def analysed(build):
    net = Net()
    net.input("x", ["batch", "length", 6])
    proto = net.model(helper.make_empty_tensor_value_info(build(net)), opset=18)
    model = ir.from_proto(proto)
    return proto, model, infer_facts(model)


def runs(proto, model):
    """Yield the runtime's output and the symbols' values, at several sizes."""
    session = ort.InferenceSession(proto.SerializeToString())
    for shape in ((1, 1, 6), (2, 4, 6), (3, 7, 6)):
        [output] = session.run(None, {"x": np.zeros(shape, "f")})
        known = {key_of(model.graph.inputs[0], axis): size for axis, size in enumerate(shape)}
        yield output, known


@pytest.mark.parametrize("case", CONTENTS)
def test_contents(case):
    proto, model, facts = analysed(CONTENTS[case])
    contents = facts.contents(model.graph.outputs[0])
    for output, known in runs(proto, model):
        assert [evaluate(entry, known) for entry in contents.ravel()] == output.ravel().tolist()


@pytest.mark.parametrize("case", SHAPES)
def test_shapes(case):
    proto, model, facts = analysed(SHAPES[case])
    [value] = model.graph.outputs
    for output, known in runs(proto, model):
        if case == "conv":
            # A window's length is left as a symbol of its own.
            known[value.name, 2] = output.shape[2]
        assert tuple(evaluate(size, known) for size in facts.shape(value)) == output.shape


@pytest.mark.parametrize("case", UNKNOWABLE)
def test_what_depends_on_the_input_is_not_guessed(case):
    _, model, facts = analysed(UNKNOWABLE[case])
    with pytest.raises(Unknown):
        facts.contents(model.graph.outputs[0])
