"""Plans and solves a model directly, for the tests of what comes between calibration and emission."""

from quantkit.backend.context import open_context
from quantkit.backend.plan.scheme import choose_scheme
from quantkit.backend.plan.selection import Selection
from quantkit.calibration.methods import RangeMethod
from quantkit.core.types import Sample
from quantkit.data.dataset import Dataset
from quantkit.graph.load import load
from quantkit.pipeline.algorithms import builder_for, scheme_without
from quantkit.pipeline.calibration import calibrated_draft
from quantkit.pipeline.ranges import Ranges
from quantkit.runtime.providers import Runtime


def solved(model, feeds, kind, skip=(), **options):
    scheme = scheme_without(choose_scheme(kind, options), skip)
    context = open_context(load(model), scheme, Selection(), Runtime())
    samples = Dataset([Sample(index, ("",), feed.copy) for index, feed in enumerate(feeds)])
    draft = calibrated_draft(context, Ranges(RangeMethod()), "model.onnx", samples)
    return context, builder_for(scheme, skip).solve(context, draft)
