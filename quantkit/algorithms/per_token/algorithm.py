"""These algorithms decide how the input of each dynamic layer gets its scale."""

from dataclasses import replace

from quantkit.algorithms.per_token.input_ranges import fit_input_ranges
from quantkit.algorithms.smoothquant.tokens import token_scale_choices
from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.scheme import Scheme
from quantkit.pipeline.build import Builder
from quantkit.pipeline.protocol import Algorithm, BuildAlgorithm, RunAlgorithm
from quantkit.pipeline.solve import Problem
from quantkit.pipeline.state import State


class TokenScales(Algorithm):
    """Token scales give each token of a layer's input a scale of its own, which is found at run time."""

    name = "token-scales"

    def why_not(self, state: State) -> str | None:
        if not any(_reads_tokens(plan) for plan in state.plans):
            return "no layer reads tokens"
        scheme = state.scheme
        has_kernels = scheme.kind == "dynamic" or (scheme.is_static and scheme.target.scales_tokens)
        return None if has_kernels else "these kernels get no scale for each token"

    def switched_off(self, scheme: Scheme) -> Scheme:
        return replace(scheme, allows_token_scales=False)


class InputScaleChoice(RunAlgorithm):
    """This algorithm gives an input one calibrated scale wherever token scales would not be worth their time."""

    name = "input-scales"

    def apply(self, state: State) -> State:
        parts = {name: part.replanned() for name, part in state.parts.items()}
        choices = {name: token_scale_choices(part.draft) for name, part in parts.items()}
        return replace(state, parts=parts).reassigned(choices)


class InputRanges(BuildAlgorithm):
    """This algorithm finds each such calibrated scale, and how far below zero the range of a token should go."""

    name = "input-scales"

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        return builder.with_solver(_solve_input_ranges)


def _reads_tokens(plan: Plan) -> bool:
    return any(layer.reads_tokens for layer in plan.layers.values())


def _solve_input_ranges(problem: Problem) -> None:
    fitted = fit_input_ranges(problem.draft)
    problem.parameters.fixed_inputs.update(fitted.fixed)
    problem.parameters.row_skews.update(fitted.row_skews)
