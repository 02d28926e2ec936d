"""What lies beneath a wrapper, and whether a call can get through it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

Env = VectorEnv[Any, Any, Any]

# The methods that do the work of `step` or `reset` without calling it.
_INSTEAD_OF: dict[str, list[tuple[str, ...]]] = {
    "step": [("step_async", "step_wait"), ("send", "recv")],
    "reset": [("reset_async", "reset_wait"), ("send_reset",)],
}


def layers(env: Env) -> Iterator[Env]:
    """`env` and all that it wraps, from the outside in."""
    yield env
    if isinstance(env, VectorWrapper):
        yield from layers(env.env)


def is_from_a_library(defined: Any) -> bool:
    """Whether a class or a method is ours or Gymnasium's, and not a user's."""
    return bool(defined.__module__.startswith(("spacecodec.", "gymnasium.")))


def obstacle(wrapper: Env, name: str) -> str | None:
    """Why `name` cannot reach the environments through every wrapper, if it cannot.

    Classes are asked and not instances, since a `__getattr__` that forwards is a way round its wrapper.
    """
    for layer in layers(wrapper):
        cls = type(layer)
        if not isinstance(layer, VectorWrapper):
            if name in ("send", "recv") and hasattr(cls, name) and not hasattr(cls, "pending_ids"):
                return f"The `{name}` of {cls.__name__} is not spacecodec's, and does not say whose rows are whose."
            return None if hasattr(cls, name) or hasattr(layer, name) else f"{cls.__name__} has no `{name}`."
        if not hasattr(cls, name):
            return (
                f"The wrapper {cls.__name__} does not pass on `{name}`. Put it round each environment instead, "
                "or use a subclass of spacecodec.wrappers.Wrapper in its place."
            )
        for whole, groups in _INSTEAD_OF.items():
            if any(name in group and _depth(cls, whole) < min(_depth(cls, n) for n in group) for group in groups):
                return (
                    f"The wrapper {cls.__name__} overrides `{whole}`, which `{name}` would go round. Move that work "
                    "into `actions`, `observations`, `rewards`, `infos`, `on_step` or `on_reset`."
                )
    return None


def _depth(cls: type, name: str) -> int:
    return next((depth for depth, base in enumerate(cls.__mro__) if name in vars(base)), len(cls.__mro__))


def autoreset_mode(env: Env) -> AutoresetMode | None:
    """An attribute comes before the metadata, which under Gymnasium 1.1 vector environments can share."""
    for layer in layers(env):
        if isinstance(mode := vars(layer).get("autoreset_mode"), AutoresetMode):
            return mode
        if not isinstance(layer, VectorWrapper) or layer.metadata is not layer.env.metadata:
            break
    given = env.metadata.get("autoreset_mode")
    return next((mode for mode in AutoresetMode if given in (mode, mode.value)), None)


# What only our own vector environments can tell.


def may_restart(env: Env) -> bool:
    """Whether the info "restarted" is ours, and not an environment's own."""
    return bool(getattr(env.unwrapped, "_may_restart", False))


def survivors(env: Env) -> set[int]:
    """The environments whose step succeeded beside one that failed, and whose result the next step would drop."""
    return set(getattr(env.unwrapped, "_survivors", ()))


def give_up(env: Env) -> None:
    """Let `close` cut short what is pending, as it does when an exception ends the environment's own `with`."""
    getattr(env.unwrapped, "_give_up", lambda: None)()
