"""The wording of the codec's errors. Nothing here runs until something has failed."""

from __future__ import annotations

import reprlib
from collections.abc import Hashable

from spacecodec.errors import EncodeError

Path = tuple[Hashable, ...]

_short = reprlib.Repr()
_short.maxother = _short.maxstring = 60
_short.maxlist = 12


def show(value: object) -> str:
    """A `repr` that is cut short."""
    try:
        return _short.repr(value)
    except ValueError:  # an integer with more digits than Python will print
        return f"a very large {type(value).__name__}"


def located(path: Path, text: str) -> str:
    where = "".join(f"[{key!r}]" for key in path)
    return f"{where}: {text}" if where else text


def misfit(path: Path, expected: str, got: str, advice: str = "") -> EncodeError:
    advice = advice or "Change what the environment returns, or its space, so that the two agree"
    return EncodeError(located(path, f"expected {expected}, got {got}. {advice}."))


def wrong_number(path: Path, dtype: object, value: object) -> EncodeError:
    advice = "Round or clip the value in the environment, or give the space a dtype that holds it"
    return misfit(path, f"a value that {dtype} holds exactly", show(value), advice)


def within(path: Path, error: EncodeError) -> EncodeError:
    """Extend the path of an error that a space nested at `path` raised."""
    text = str(error)
    error.args = (located(path, "").removesuffix(": ") + text if text.startswith("[") else located(path, text),)
    return error
