"""What `call`, `get_attr` and `set_attr` run in a worker."""

from __future__ import annotations

import inspect
from typing import Any

from spacecodec._engine import sets_attribute


def set_by_method(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (args[0] if args else kwargs.get("name")) if name == "set_wrapper_attr" else None


may_set_attribute = sets_attribute(set_by_method)
"""Marks a function that calls the method `name` of an environment with `args` and `kwargs`."""


@may_set_attribute
def call(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    attribute = layers_of(env).get_wrapper_attr(name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


@sets_attribute(lambda name, value: name)
def set_attr(env: Any, name: str, value: Any) -> None:
    layers_of(env).set_wrapper_attr(name, value)


def allowed(name: str) -> str:
    """For the parent, to check a name before it is called."""
    if name in ("reset", "step", "close"):
        raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
    return name


def layers_of(env: Any) -> Any:
    """What has Gymnasium's two methods for an attribute of any wrapper. PettingZoo's environments lack them."""
    return env if hasattr(env, "get_wrapper_attr") else _Layers(env)


class _Layers:
    def __init__(self, env: Any) -> None:
        self._layers = [env]
        while hasattr(inner := _inner(self._layers[-1]), "step") and all(inner is not each for each in self._layers):
            self._layers.append(inner)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self if name == "set_wrapper_attr" else self._holders(name)[0], name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        for holder in self._holders(name):  # PettingZoo's converters keep copies of some
            setattr(holder, name, value)

    def _holders(self, name: str) -> list[Any]:
        """The layers that have the attribute themselves, not by a `__getattr__` that forwards; else the outermost."""
        holders = [layer for layer in self._layers if inspect.getattr_static(layer, name, self) is not self]
        return holders or self._layers[:1]


def _inner(layer: Any) -> Any:
    attributes = getattr(layer, "__dict__", {})
    return attributes.get("env", attributes.get("aec_env"))
