"""A size as a polynomial with integer coefficients, such as `12 * batch` or `past + tokens`.

Two sizes compare equal only if they are equal for every input. Sizes that compare unequal may still be equal in a run.
SymPy could hold these too, but importing it takes longer than the analysis of a whole decoder.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass


class Unknown(Exception):
    """The graph does not say what was asked for."""


@dataclass(frozen=True, eq=False)
class Symbol:
    """An integer that is known only when the model runs."""

    # Symbols are numbered as they are made, which gives monomials a fixed order.
    number: int
    # The input and axis that a free symbol stands for, or the function and operands of a derived one.
    key: Hashable
    # False for a number that was read from a tensor's contents, which may be -1.
    is_length: bool = True
    function: Callable[..., int] | None = None
    operands: tuple["Dim", ...] = ()


# A product of symbols, with the highest numbers first. The empty product is 1.
Monomial = tuple[Symbol, ...]


@dataclass(frozen=True)
class Size:
    """A sum of monomials with their coefficients. It has at least one symbol: a fixed size is a plain int."""

    terms: frozenset[tuple[Monomial, int]]

    def __add__(self, other: "Dim") -> "Dim":
        return _sum_of([*self.terms, *_terms(other)])

    def __mul__(self, other: "Dim") -> "Dim":
        return _sum_of(
            (_monomial([*left, *right]), left_factor * right_factor)
            for left, left_factor in self.terms
            for right, right_factor in _terms(other)
        )

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


Dim = int | Size
Shape = tuple[Dim, ...]


def product(sizes: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for size in sizes:
        result = result * size
    return result


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Divide by long division, and return None if that leaves a remainder."""
    if divisor == 0:
        return None
    divisor_monomial, divisor_factor = _leading_term(divisor)
    quotient: Dim = 0
    remainder = dividend
    while remainder != 0:
        monomial, factor = _leading_term(remainder)
        if factor % divisor_factor or Counter(divisor_monomial) - Counter(monomial):
            return None
        left_over = Counter(monomial) - Counter(divisor_monomial)
        term = _sum_of([(_monomial(left_over.elements()), factor // divisor_factor)])
        quotient = quotient + term
        remainder = remainder - term * divisor
    return quotient


def fixed_ratio(dividend: Dim, divisor: Dim) -> int | None:
    """Return the whole number by which one size is a multiple of another, if there is one."""
    quotient = exact_quotient(dividend, divisor)
    return quotient if isinstance(quotient, int) else None


def is_made_of_lengths(size: Dim) -> bool:
    return all(symbol.is_length for monomial, _ in _terms(size) for symbol in monomial)


def is_never_negative(size: Dim) -> bool:
    return is_made_of_lengths(size) and all(factor > 0 for _, factor in _terms(size))


def evaluate(size: Dim, known: Mapping[Hashable, int]) -> int:
    """Return the size in a run whose free symbols have these values, given by their keys."""

    def value_of(symbol: Symbol) -> int:
        if symbol.function is not None:
            return symbol.function(*(evaluate(operand, known) for operand in symbol.operands))
        if symbol.key not in known:
            raise Unknown
        return known[symbol.key]

    return sum(factor * math.prod(map(value_of, monomial)) for monomial, factor in _terms(size))


class Symbols:
    """Makes the symbols of one analysis. Asking twice for the same thing gives the same symbol."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Size] = {}
        self._broadcast_members: dict[Dim, frozenset[Dim]] = {}

    def free(self, key: Hashable, is_length: bool = True) -> Size:
        return self._register(Symbol(len(self._by_key), key, is_length))

    def derived(self, function: Callable[..., int], *operands: Dim) -> Dim:
        """Return the result of a function that is no polynomial, such as a division that rounds."""
        if all(isinstance(operand, int) for operand in operands):
            return function(*operands)
        is_length = all(map(is_made_of_lengths, operands))
        return self._register(Symbol(len(self._by_key), (function, operands), is_length, function, operands))

    def broadcast(self, first: Dim, second: Dim) -> Dim:
        """Return the size that two axes broadcast to. Two free sizes give a third, because either may be 1."""
        if first == second or second == 1:
            return first
        if first == 1 or isinstance(second, int):
            return second
        if isinstance(first, int):
            return first
        # As a set, so that the size does not change again at each residual connection.
        members = self._members(first) | self._members(second)
        size = self._register(Symbol(len(self._by_key), members, True, _broadcast, tuple(members)))
        self._broadcast_members[size] = members
        return size

    def _members(self, size: Dim) -> frozenset[Dim]:
        return self._broadcast_members.get(size, frozenset([size]))

    def _register(self, symbol: Symbol) -> Size:
        return self._by_key.setdefault(symbol.key, Size(frozenset([((symbol,), 1)])))


def _broadcast(*sizes: int) -> int:
    return next((size for size in sizes if size != 1), 1)


def _terms(size: Dim) -> Iterable[tuple[Monomial, int]]:
    if isinstance(size, Size):
        return size.terms
    return [((), size)] if size else []


def _monomial(symbols: Iterable[Symbol]) -> Monomial:
    return tuple(sorted(symbols, key=lambda symbol: -symbol.number))


def _sum_of(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    factors: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        factors[monomial] += factor
    kept = frozenset((monomial, factor) for monomial, factor in factors.items() if factor)
    has_symbols = any(monomial for monomial, _ in kept)
    return Size(kept) if has_symbols else factors[()]


def _leading_term(size: Dim) -> tuple[Monomial, int]:
    """Return the first term in graded lexicographic order, which long division needs."""
    return max(_terms(size), key=lambda term: (len(term[0]), [symbol.number for symbol in term[0]]))
