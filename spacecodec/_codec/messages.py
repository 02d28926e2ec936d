"""The wording of the codec's errors. Nothing here runs until something has failed."""

from __future__ import annotations

import reprlib
from collections.abc import Hashable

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


def misfit(path: Path, expected: str, got: str, advice: str = "") -> EncodeError:
    return EncodeError(located(path, f"expected {expected}, got {got}. {advice or _MISFIT_ADVICE}."))


def wrong_number(path: Path, dtype: object, value: object) -> EncodeError:
    return misfit(path, f"a value that {dtype} holds exactly", show(value), _NUMBER_ADVICE)


def with_advice(error: EncodeError, advice: str) -> EncodeError:
    """For a value that did not come from an environment, which the usual advice would blame."""
    error.args = (str(error).replace(_MISFIT_ADVICE, advice).replace(_NUMBER_ADVICE, advice),)
    return error


def within(path: Path, error: EncodeError) -> EncodeError:
    """Extend the path of an error that a space nested at `path` raised."""
    text = str(error)
    error.args = (show_path(path) + text if text.startswith("[") else located(path, text),)
    return error


def in_row(error: EncodeError, row: int, shape: tuple[int, ...]) -> EncodeError:
    """Add to an error which row of a batch, with the leading shape given, it is about."""
    if shape:
        position = tuple(map(int, np.unravel_index(row, shape))) if len(shape) > 1 else row
        error.args = (f"{error} It is in row {position} of the batch.",)
    return error
