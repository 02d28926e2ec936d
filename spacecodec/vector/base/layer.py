"""The base of what stands on another vector environment, and whether a call can get through a stack of those."""

from __future__ import annotations

import functools
import inspect
import operator
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from spacecodec.vector.base.front_end import CommonMethods
from spacecodec.vector.base.statistics import held_statistics
from spacecodec.vector.base.stepping import LayerMethods, Relay

Env = VectorEnv[Any, Any, Any]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# The methods that do the work of `step` or `reset` without calling it.
_INSTEAD_OF: dict[str, list[tuple[str, ...]]] = {
    "step": [("step_async", "step_wait"), ("send", "recv")],
    "reset": [("reset_async", "reset_wait"), ("send_reset",)],
}


def _passed_on(
    method: Callable[Concatenate[Any, _Arguments], _Result],
) -> Callable[Concatenate[Any, _Arguments], _Result]:
    """A method with the same signature and docstring, which calls that of the vector environment beneath."""

    @functools.wraps(method)
    def pass_on(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("env_ids", 0) is None and method.__name__ in ("get_attr", "set_attr", "render"):
            del kwargs["env_ids"]  # which Gymnasium's methods of these names do not take
        return layer._look_up(method.__name__)(*args, **kwargs)

    return pass_on


class Layer(LayerMethods, CommonMethods):
    """Passes on the whole interface through its `_relay`. A wrapper is one, and so is `AgentsAsEnvs`."""

    _relay: Relay

    apply = _passed_on(CommonMethods.apply)
    call = _passed_on(CommonMethods.call)
    call_async = _passed_on(CommonMethods.call_async)
    call_wait = _passed_on(CommonMethods.call_wait)
    call_each = _passed_on(CommonMethods.call_each)
    get_attr = _passed_on(CommonMethods.get_attr)
    set_attr = _passed_on(CommonMethods.set_attr)
    render = _passed_on(CommonMethods.render)

    def get_wrapper_attr(self, name: str) -> Any:
        """The attribute `name` of the outermost layer that has one. For those of the environments, use `get_attr`."""
        for layer in every_layer(self):
            if hasattr(layer, name):
                return getattr(layer, name)
        raise AttributeError(f"No layer of {self} has the attribute {name!r}. For the environments', use `get_attr`.")

    @property
    def single_state_space(self) -> Space[Any]:
        """Over a `ParallelVectorEnv` with `state=True`, the space of one row of `infos["state"]`."""
        for layer in every_layer(self):
            if "_single_state_space" in vars(layer):
                return layer._single_state_space  # type: ignore[no-any-return]
        raise AttributeError("Only a ParallelVectorEnv with `state=True` has a state space.")

    @property
    def state_space(self) -> Space[Any]:
        """Over a `ParallelVectorEnv` with `state=True`, the space of the whole of `infos["state"]`."""
        return batch_space(self.single_state_space, self.num_envs)

    def _look_up(self, name: str) -> Any:
        return self._relay.beneath(self, name)

    def close(self, timeout: float | None = None, terminate: bool | None = None, **kwargs: Any) -> None:
        """Close the vector environment beneath, with `timeout`, `terminate` and any other keywords that are given."""
        given = {name: value for name, value in [("timeout", timeout), ("terminate", terminate)] if value is not None}
        self._look_up("close")(**given, **kwargs)

    def _give_up(self) -> None:
        if isinstance(bottom := self._look_up("unwrapped"), CommonMethods):
            bottom._give_up()

    update_running_mean = property(
        operator.attrgetter("_update_running_mean"),  # which a step reads sooner than a method
        lambda self, updates: setattr(self, "_update_running_mean", updates),
        doc="Whether rows enter the running statistics. On a wrapper that has none, it stands for all beneath it.",
    )

    @property
    def _update_running_mean(self) -> bool:
        """Gymnasium keeps the flag under this name, and scripts set it."""
        if "_update_running_mean" in vars(self):
            return bool(vars(self)["_update_running_mean"])
        return any(layer.update_running_mean for layer in self._normalizers_beneath())

    @_update_running_mean.setter
    def _update_running_mean(self, updates: bool) -> None:
        if "_update_running_mean" in vars(self) or _is_being_made(self) or held_statistics(self):
            vars(self)["_update_running_mean"] = updates
        else:
            for layer in self._normalizers_beneath():
                layer.update_running_mean = updates

    def _normalizers_beneath(self) -> list[Any]:
        if found := [layer for layer in every_layer(self) if layer is not self and has_own_flag(layer)]:
            return found
        raise AttributeError(
            f"Neither {type(self).__name__} nor any wrapper beneath it has running statistics, so there is no "
            "`update_running_mean`. For wrappers inside the environments, use `set_attr`."
        )


def has_own_flag(layer: Env) -> bool:
    """Whether its `update_running_mean` is about statistics of its own."""
    defined = inspect.getattr_static(layer, "update_running_mean", None)
    return (
        "_update_running_mean" in vars(layer) if defined is vars(Layer)["update_running_mean"] else defined is not None
    )


def _is_being_made(layer: Layer) -> bool:
    """A user's wrapper that sets the flag in its constructor means one of its own."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "__init__"]
    return any(frame.f_locals.get(name) is layer for frame in frames for name in frame.f_code.co_varnames[:1])


def layers(env: Env) -> Iterator[Env]:
    """`env` and all that it wraps, from the outside in."""
    yield env
    if isinstance(env, VectorWrapper):
        yield from layers(env.env)


def every_layer(env: Any) -> Iterator[Any]:
    """The same, and on through `AgentsAsEnvs`, beneath which the rows are others."""
    *wrappers, bottom = layers(env)
    yield from (*wrappers, bottom)
    if isinstance(bottom, Layer):
        yield from every_layer(vars(bottom)["envs"])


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
            if name in ("send", "send_reset", "recv") and hasattr(cls, name) and not isinstance(layer, CommonMethods):
                return f"The `{name}` of {cls.__name__} is not spacecodec's, and does not say whose rows are whose."
            return None if hasattr(cls, name) or hasattr(layer, name) else f"{cls.__name__} has no `{name}`."
        if not hasattr(cls, name):
            return (
                f"The wrapper {cls.__name__} does not pass on `{name}`. Use the one of that name in "
                "spacecodec.wrappers. If there is none, put it round each environment, or subclass our Wrapper."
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
