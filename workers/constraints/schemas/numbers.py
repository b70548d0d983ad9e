"""Lexemes for the numbers within a schema's bounds. Every run of digits is bounded, or a model can loop in it."""

import json
import math
import sys
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Self

from treadle.workers.constraints.schemas.branches import Branch

MAX_DIGITS = 20  # on each side of the point, which holds any 64-bit integer and any double's digits
_MAX_BOUND_DIGITS = 80  # A schema's bound may need more digits before the point, up to those of a 256-bit integer.
_MAX_EXPONENT = 307  # Within it, a double neither overflows nor vanishes.
_MAX_MULTIPLE = Fraction(10**15)  # llguidance takes bounds as doubles, which are exact up to here.
_CACHED_RANGES = 256
_FRACTION = rf"(\.[0-9]{{1,{MAX_DIGITS}}})?"


@dataclass(frozen=True, slots=True)
class NumberRange:
    """Inclusive bounds, which are None where there is none."""

    low: Fraction | None
    high: Fraction | None
    is_integer: bool

    @classmethod
    def of(cls, branch: Branch, is_integer: bool) -> Self:
        lows = _inclusive_bounds(branch, "minimum", "exclusiveMinimum", 1, is_integer)
        negated_highs = _inclusive_bounds(branch, "maximum", "exclusiveMaximum", -1, is_integer)
        return cls(max(lows, default=None), -max(negated_highs) if negated_highs else None, is_integer)

    def holds(self, number: float) -> bool:
        value = exact(number)
        return (self.low is None or self.low <= value) and (self.high is None or value <= self.high)

    @lru_cache(_CACHED_RANGES)  # noqa: B019 - Ranges are small values, and tools repeat the same few.
    def lexeme(self) -> str | None:
        """The Lark for these numbers, or None if there are none."""
        zero = Fraction(0)
        alternatives = self._magnitudes(max(self.low or zero, zero), self.high)
        if self.low is None or self.low < 0:
            # Zero has no sign.
            smallest = Fraction(1) if self.is_integer else Fraction(1, 10**_MAX_EXPONENT)
            negatives = self._magnitudes(max(-(self.high or zero), smallest), None if self.low is None else -self.low)
            alternatives += [f"-({'|'.join(negatives)})"] if negatives else []
        if self.low is None and self.high is None and not self.is_integer:
            alternatives.append(f"-?(0|[1-9][0-9]{{0,{MAX_DIGITS - 1}}}){_FRACTION}([eE][-+]?[0-9]{{1,2}})?")
        return f"/{'|'.join(alternatives)}/" if alternatives else None

    def multiples_rule(self, divisors: list[float]) -> str:
        """A Lark rule for the multiples of all divisors among these numbers. llguidance's own compiler writes it."""
        schema = {
            "type": "integer" if self.is_integer else "number",
            "minimum": float(-_MAX_MULTIPLE if self.low is None else max(self.low, -_MAX_MULTIPLE)),
            "maximum": float(_MAX_MULTIPLE if self.high is None else min(self.high, _MAX_MULTIPLE)),
            "allOf": [{"multipleOf": _readable_divisor(divisor)} for divisor in divisors],
            "x-guidance": {"whitespace_flexible": False},
        }
        return f"%json {json.dumps(schema)}"

    def on_multiples(self, divisor: float) -> Self:
        """The range with each bound moved inwards to a multiple."""
        step = exact(divisor)
        low = None if self.low is None else math.ceil(self.low / step) * step
        high = None if self.high is None else math.floor(self.high / step) * step
        return type(self)(low, high, self.is_integer)

    def _magnitudes(self, low: Fraction, high: Fraction | None) -> list[str]:
        """Regular expressions for the unsigned numbers from `low`, which is not negative, to `high`."""
        if high is not None and high < low:
            return []
        fraction_digits = 0 if self.is_integer else MAX_DIGITS
        scale = 10**fraction_digits
        whole_digits = max(MAX_DIGITS, len(str(int(low))) + 1)
        if self.is_integer and high is not None:
            whole_digits = _MAX_BOUND_DIGITS
        most = 10 ** min(whole_digits, _MAX_BOUND_DIGITS) * scale - 1
        if high is not None:
            most = min(most, math.floor(high * scale))
        plain = _decimals(math.ceil(low * scale), most, fraction_digits)
        if self.is_integer:
            return plain
        return plain + _with_exponents(low, high) or [repr(float(low)).replace(".", r"\.").replace("+", r"\+")]


def exact(number: float) -> Fraction:
    """The number as its JSON spelled it: a tenth for 0.1."""
    return Fraction(repr(number))


def _inclusive_bounds(branch: Branch, inclusive: str, exclusive: str, sign: int, is_integer: bool) -> list[Fraction]:
    """The lower bounds on `sign` times the number."""
    bounds = []
    for part in branch.parts:
        closed_bound, open_bound = part.get(inclusive), part.get(exclusive)
        if isinstance(open_bound, bool):  # Draft 4 has a flag beside the bound.
            open_bound = closed_bound if open_bound else None
        if closed_bound is not None:
            bounds.append(exact(sign * closed_bound))
        if open_bound is not None:
            bounds.append(_next_above(sign * open_bound, is_integer))
    return bounds


def _next_above(bound: float, is_integer: bool) -> Fraction:
    """The next integer, or the next double: a client would read 0.99999999999999999 as 1."""
    if is_integer or abs(bound) >= sys.float_info.max:
        return Fraction(math.floor(exact(bound)) + 1)
    return exact(math.nextafter(bound, math.inf))


def _readable_divisor(divisor: float) -> float:
    """The divisor, or a double beside it, whichever llguidance reads as the divisor's decimal digits.

    llguidance multiplies by ten until no fraction is left, which turns 0.07 into 7.000000000000001 and goes on.
    """
    for candidate in (divisor, math.nextafter(divisor, 0), math.nextafter(divisor, math.inf)):
        digits, scale = candidate, 1
        while digits % 1:
            digits, scale = digits * 10, scale * 10
        if Fraction(int(digits), scale) == exact(divisor):
            return candidate
    return divisor


def _with_exponents(low: Fraction, high: Fraction | None) -> list[str]:
    """Regular expressions for numbers such as 6.02e23, with each exponent that keeps them all within the bounds."""
    least = max(-_MAX_EXPONENT, -_floor_log10(1 / low)) if low else -_MAX_EXPONENT
    if high == 0:
        return []
    most = _MAX_EXPONENT if high is None else min(_MAX_EXPONENT, _floor_log10(high) - 1)
    exponents = [rf"\+?0?{digits}" for digits in _decimals(max(least, 0), most, 0)]
    exponents += [f"-0?{digits}" for digits in _decimals(max(-most, 1), -least, 0)]
    return [f"[1-9]{_FRACTION}[eE]({'|'.join(exponents)})"] if exponents else []


def _floor_log10(value: Fraction) -> int:
    estimate = len(str(value.numerator)) - len(str(value.denominator))
    return estimate if Fraction(10) ** estimate <= value else estimate - 1


def _decimals(low: int, high: int, fraction_digits: int) -> list[str]:
    """Regular expressions for the decimals from `low` to `high`, which count units of the last fraction digit."""
    if high < low:
        return []
    first, last = (str(bound).zfill(fraction_digits + 1) for bound in (low, high))
    if len(first) == len(last):
        return [_between(first, last, len(first) - fraction_digits)]
    shortest, longest = len(first) - fraction_digits, len(last) - fraction_digits
    alternatives = [
        _between(first, "9" * len(first), shortest),
        _between("1".ljust(len(last), "0"), last, longest),
    ]
    if longest - shortest > 1:
        alternatives.append(f"[1-9][0-9]{{{shortest},{longest - 2}}}{_FRACTION if fraction_digits else ''}")
    return alternatives


def _between(low: str, high: str, whole_digits: int) -> str:
    """A regular expression for the digits from `low` to `high`, which are equally long.

    The point comes after `whole_digits` of them, which is negative once it is past. Zeros that end a fraction are
    optional.
    """
    if not low:
        return ""
    may_be_zeros = not low.strip("0")
    if may_be_zeros and not high.strip("9"):
        if whole_digits < 0:
            return f"[0-9]{{0,{len(low)}}}"
        return f"[0-9]{{{whole_digits}}}{_FRACTION if len(low) > whole_digits else ''}"

    zeros, nines = "0" * (len(low) - 1), "9" * (len(low) - 1)
    first, last = int(low[0]), int(high[0])
    if first == last:
        spans = [(first, last, low[1:], high[1:])]
    else:
        spans = [(first, first, low[1:], nines), (first + 1, last - 1, zeros, nines), (last, last, zeros, high[1:])]
    digits = "|".join(
        f"[{start}-{end}]{_between(least, most, whole_digits - 1)}" for start, end, least, most in spans if start <= end
    )
    expression = rf"(\.({digits}))" if whole_digits == 0 else f"({digits})"
    return f"{expression}?" if may_be_zeros and whole_digits <= 0 else expression
