"""What `call`, `get_attr` and `set_attr` run in a worker."""

from __future__ import annotations

from typing import Any

import gymnasium


def call(env: gymnasium.Env[Any, Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    attribute = env.get_wrapper_attr(name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def set_attr(env: gymnasium.Env[Any, Any], name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)


def allowed(name: str) -> str:
    """For the parent, to check a name before it is called."""
    if name in ("reset", "step", "close"):
        raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
    return name
