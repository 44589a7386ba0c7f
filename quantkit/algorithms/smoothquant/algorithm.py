"""SmoothQuant takes its place in the pipeline here, with the two standardisations that share its name."""

from dataclasses import replace

from quantkit.algorithms.smoothquant.calibrated import smooth
from quantkit.algorithms.smoothquant.tokens import smooth_tokens
from quantkit.algorithms.standardisation import has_unlike_features, standardise_features, standardise_tables
from quantkit.backend.plan.scheme import Scheme
from quantkit.pipeline.build import Builder
from quantkit.pipeline.protocol import NOT_CALIBRATED, BuildAlgorithm
from quantkit.pipeline.state import State


class SmoothQuant(BuildAlgorithm):
    """SmoothQuant (Xiao et al., 2023) moves the outliers of a layer's input channels into its weights."""

    name = "smooth"

    def why_not(self, state: State) -> str | None:
        return None if _observes_inputs(state) else NOT_CALIBRATED

    def switched_off(self, scheme: Scheme) -> Scheme:
        # The choice of token scales has to know that the inputs will stay as they are.
        return replace(scheme, smooths=False)

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        return builder.with_passes(smooth, smooth_tokens, counted_as=self.name)


class _Standardisation(BuildAlgorithm):
    """Standardisation brings features of unlike units to one size. With no data, it goes by the weights."""

    name = "smooth"

    def why_not(self, state: State) -> str | None:
        if _observes_inputs(state) or any(has_unlike_features(plan) for plan in state.plans):
            return None
        return NOT_CALIBRATED


class TableStandardisation(_Standardisation):
    """This standardises the features that are looked up in tables."""

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        return builder.with_passes(standardise_tables, counted_as=self.name)


class FeatureStandardisation(_Standardisation):
    """This standardises the features that a layer reads."""

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        return builder.with_passes(standardise_features, counted_as=self.name)


def _observes_inputs(state: State) -> bool:
    """Return whether the run gets statistics or rows of any layer's input."""
    return state.has_calibrated_layers or state.fits_layers_on_rows
