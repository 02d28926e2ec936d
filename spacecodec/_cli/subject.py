"""The environment that `bench` times, and the line of Python that makes the same."""

from __future__ import annotations

import copy
import json
import keyword
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium

from spacecodec._codec.messages import show
from spacecodec.vector.base.arguments import EnvFn
from spacecodec.vector.base.specs import env_fn, find_spec


@dataclass(frozen=True)
class Subject:
    """It has either an id, or a factory as `module:callable`."""

    env_id: str | None
    factory: str | None
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return self.factory or self.env_id or ""

    def env_fn(self) -> EnvFn:
        """Each environment gets keywords of its own, as it does from the line of Python."""
        function = self._registered() if self.factory is None else _resolve(self.factory)
        return lambda: function(**copy.deepcopy(self.kwargs))

    def _registered(self) -> Callable[..., Any]:
        try:
            spec = find_spec(self.name)
        except gymnasium.error.NameNotFound as error:
            module, _, name = self.name.partition(":")
            if callable(getattr(sys.modules.get(module), name, None)):
                raise ValueError(f"it is not a registered id. Pass it as --factory {self.name}") from error
            raise
        return lambda **kwargs: env_fn(self.name, spec, (), kwargs)()

    def code(self, num_envs: int, chosen: dict[str, Any]) -> str:
        env_id = json.dumps(self.env_id, ensure_ascii=False)
        given = {name: repr(value).replace("'", '"') for name, value in chosen.items() if value is not None}
        if self.factory is None and not self.kwargs:
            options = "".join(f', vector_kwargs={{"{name}": {value}}}' for name, value in given.items())
            return f"from spacecodec.vector import make_vec; envs = make_vec({env_id}, {num_envs}{options})"
        module, name = (self.factory or "gymnasium:make").split(":")
        arguments = ", ".join([*([] if self.factory else [env_id]), *map(_keyword, self.kwargs.items())])
        options = "".join(f", {name}={value}" for name, value in given.items())
        constants = "from math import inf, nan; " if re.search(r"\b(inf|nan)\b", arguments) else ""
        return (
            f"import {module}; {constants}from spacecodec.vector import AsyncVectorEnv; "
            f"envs = AsyncVectorEnv([lambda: {module}.{name}({arguments})] * {num_envs}{options})"
        )


def _resolve(factory: str) -> Callable[..., Any]:
    if not re.fullmatch(r"[\w.]+:[\w.]+", factory):
        raise ValueError("--factory takes a module and a name in it, such as my_package.envs:make_env")
    function: Callable[..., Any] = pkgutil.resolve_name(factory)
    if not callable(function):
        raise TypeError(f"it is {show(function)}, and not a function or a class that makes an environment")
    return function


def _keyword(item: tuple[str, Any]) -> str:
    name, value = item
    return f"{name}={value!r}" if name.isidentifier() and not keyword.iskeyword(name) else f"**{dict([item])!r}"
