"""Cross-layer equalization takes its place in the pipeline here."""

from quantkit.algorithms.equalization.equalize import equalize
from quantkit.backend.plan.scheme import Scheme
from quantkit.pipeline.build import Builder
from quantkit.pipeline.protocol import NOT_CALIBRATED, BuildAlgorithm
from quantkit.pipeline.state import State


class Equalization(BuildAlgorithm):
    """Equalization rescales the channels between two layers, so that one activation scale suits them all."""

    name = "equalize"

    def why_not(self, state: State) -> str | None:
        return None if state.has_calibrated_layers else NOT_CALIBRATED

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        return builder.with_passes(equalize, counted_as=self.name)
