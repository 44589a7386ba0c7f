"""Plans and solves a model directly, for the tests of what comes between calibration and emission."""

from quantkit.backend.context import open_context
from quantkit.backend.plan.scheme import choose_scheme
from quantkit.backend.plan.selection import Selection
from quantkit.calibration.methods import RangeMethod
from quantkit.core.types import Sample
from quantkit.data.dataset import Dataset
from quantkit.graph.load import load
from quantkit.pipeline.build import solve
from quantkit.pipeline.ranges import Ranges
from quantkit.pipeline.steps import measured
from quantkit.runtime.providers import Runtime


def solved(model, feeds, kind, **options):
    context = open_context(load(model), choose_scheme(kind, options), Selection(), Runtime())
    samples = Dataset([Sample(index, ("",), feed.copy) for index, feed in enumerate(feeds)])
    return context, solve(context, measured(context, Ranges(RangeMethod()), "model.onnx", samples))
