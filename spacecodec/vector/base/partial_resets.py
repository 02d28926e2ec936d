"""Whether a `reset_mask` will be honoured. Where it is not, every environment is reset, and no row shows that."""

from __future__ import annotations

import dis
import inspect
from typing import Any

from gymnasium.vector import VectorEnv

from spacecodec.vector.base.front_end import CommonMethods
from spacecodec.vector.base.layer import Env, layers


def why_no_partial_resets(env: Env) -> str | None:
    if env.metadata.get("reset_mask") or (culprit := _first_unknown(env, set())) is None:
        return None
    return (
        f"{type(culprit).__name__} is not known to honour `reset_mask`, and may reset all of its environments. "
        'Reset them all or, if it does honour the mask, say so on it with `unwrapped.metadata["reset_mask"] = True`.'
    )


def _first_unknown(env: Env, seen: set[int]) -> Env | None:
    """The bottom is known if one of its methods names the mask, or if it is made of vector environments that are."""
    *_, bottom = stack = list(layers(env))
    seen.add(id(bottom))
    if deaf := [layer for layer in stack if _ignores_options(layer.reset)]:
        return deaf[0]
    codes = [getattr(each, "__code__", None) for each in _methods(bottom)]
    if isinstance(bottom, CommonMethods) or any("reset_mask" in (*c.co_consts, *c.co_varnames) for c in codes if c):
        return None
    values = [each for value in vars(bottom).values() for each in (value if type(value) in (list, tuple) else [value])]
    inner = [each for each in values if isinstance(each, VectorEnv) and id(each.unwrapped) not in seen]
    return None if inner and all(_first_unknown(each, seen) is None for each in inner) else bottom


def _methods(env: Env) -> list[Any]:
    return [inspect.unwrap(each) for cls in type(env).__mro__ for each in vars(cls).values() if callable(each)]


def _ignores_options(method: Any) -> bool:
    """Whether it is Python code that never reads an argument but its seed."""
    if not inspect.isfunction(function := inspect.unwrap(getattr(method, "__func__", method))):
        return False
    arguments = set(list(inspect.signature(function).parameters)[1:]) - {"seed"}
    loads = [each.argval for each in dis.get_instructions(function) if "LOAD" in each.opname]
    return not any(name in (load if type(load) is tuple else (load,)) for name in arguments for load in loads)
