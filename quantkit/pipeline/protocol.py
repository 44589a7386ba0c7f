"""Every algorithm is one of the three classes here, which differ in when they act."""

from abc import ABC, abstractmethod

from quantkit.backend.plan.scheme import Scheme
from quantkit.pipeline.build import Builder
from quantkit.pipeline.config import PipelineConfig
from quantkit.pipeline.state import State

# Several algorithms work only on layers whose activations have static quantization parameters.
NOT_CALIBRATED = "no layer has calibrated ranges"


class Algorithm:
    """An algorithm of this class alone is a setting of the scheme, which planning or emission goes by."""

    # This is how --skip and the summary spell it. Algorithms that share a name are skipped together.
    name: str

    def why_not(self, state: State) -> str | None:
        """Return the reason that the algorithm cannot act on this run, or None if it may.

        An algorithm that --skip can name is also asked before any sample is drawn.
        """
        return None

    def switched_off(self, scheme: Scheme) -> Scheme:
        """Return the scheme of a run that leaves this algorithm out."""
        return scheme


class RunAlgorithm(Algorithm, ABC):
    """A run algorithm acts once, on the state of the whole run, unless `why_not` gives a reason."""

    # An algorithm that takes time has this progress line, which is shown while it acts.
    label: str | None = None

    def is_wanted(self, config: PipelineConfig) -> bool:
        """Return whether the options call for this algorithm."""
        return True

    def left_out(self, state: State, reason: str) -> State:
        """Return the state with which the run goes on, where the options call for the algorithm but it cannot act."""
        return state

    @abstractmethod
    def apply(self, state: State) -> State:
        """Return the state after the algorithm has acted."""


class BuildAlgorithm(Algorithm, ABC):
    """A build algorithm acts each time that a part is built.

    Each build has a plan of its own, so the builder gets the algorithm whatever `why_not` says of the first plan.
    """

    @abstractmethod
    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        """Return a builder that also runs this algorithm."""
