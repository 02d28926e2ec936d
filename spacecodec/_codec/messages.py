"""The wording of the codec's errors. Nothing here runs until something has failed."""

from __future__ import annotations

import reprlib
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from spacecodec.errors import EncodeError

Path = tuple[Hashable, ...]

_MISFIT_ADVICE = "Change what the environment returns, or its space, so that the two agree"
_NUMBER_ADVICE = "Round or clip the value in the environment, or give the space a dtype that holds it"

_short = reprlib.Repr()
_short.maxother = _short.maxstring = 60
_short.maxlist = 12


def show(value: object) -> str:
    """A `repr` that is cut short."""
    try:
        return _short.repr(value)
    except ValueError:  # an integer with more digits than Python will print
        return f"a very large {type(value).__name__}"


def show_path(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def show_size(size: int) -> str:
    """Such as "1536 bytes (1.5 KiB)"."""
    units = [(unit, size / 1024**power) for power, unit in enumerate("KMGTPE", 1) if 1024**power <= size < 2**70]
    return f"{show(size)} bytes" + (f" ({units[-1][1]:.1f} {units[-1][0]}iB)" if units else "")


def located(path: Path, text: str) -> str:
    return f"{show_path(path)}: {text}" if path else text


class Wording(NamedTuple):
    """The parts of an EncodeError's message, which the error keeps so that an outer call can add to them."""

    path: Path
    problem: str
    advice: str = ""
    row: str = ""

    def given_to(self, error: EncodeError) -> EncodeError:
        error.args = (located(self.path, f"{self.problem}{self.advice and f'. {self.advice}.'}{self.row}"),)
        vars(error)["_wording"] = self
        return error


def _wording(error: EncodeError) -> Wording:
    return vars(error).get("_wording") or Wording((), str(error))  # a user's code may have raised it


def refusal(path: Path, problem: str, advice: str = "", cls: type[EncodeError] = EncodeError) -> EncodeError:
    return Wording(path, problem, advice).given_to(cls())


def misfit(path: Path, expected: str, got: str, advice: str = "") -> EncodeError:
    return refusal(path, f"expected {expected}, got {got}", advice or _MISFIT_ADVICE)


def wrong_number(path: Path, dtype: object, value: object) -> EncodeError:
    return misfit(path, f"a value that {dtype} holds exactly", show(value), _NUMBER_ADVICE)


def with_advice(error: EncodeError, advice: str) -> EncodeError:
    """For a value that did not come from an environment, which the usual advice would blame."""
    blames_environment = _wording(error).advice in (_MISFIT_ADVICE, _NUMBER_ADVICE)
    return _wording(error)._replace(advice=advice).given_to(error) if blames_environment else error


def within(path: Path, error: EncodeError) -> EncodeError:
    """Extend the path of an error that a space nested at `path` raised."""
    return _wording(error)._replace(path=path + _wording(error).path).given_to(error)


def in_row(error: EncodeError, row: int, shape: tuple[int, ...]) -> EncodeError:
    """Add to an error which row of a batch, with the leading shape given, it is about."""
    if not shape:
        return error
    position = tuple(map(int, np.unravel_index(row, shape))) if len(shape) > 1 else row
    return _wording(error)._replace(row=f"{_wording(error).row} It is in row {position} of the batch.").given_to(error)
