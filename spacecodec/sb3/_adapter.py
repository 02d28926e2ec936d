"""Any Gymnasium vector environment as a `VecEnv`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import NoAsyncCallError
from gymnasium.spaces import MultiBinary, flatdim
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from spacecodec._codec.compile import ARRAYS, compile_space, kind, snapshot
from spacecodec._codec.messages import show
from spacecodec._wire.tensors import to_numpy
from spacecodec.sb3 import _calls
from spacecodec.sb3._infos import LastInfos
from spacecodec.sb3._statistics import VecStatistics, has_statistics
from spacecodec.vector import ConcatVectorEnv
from spacecodec.vector.base.front_end import CommonMethods
from spacecodec.vector.base.layer import autoreset_mode
from spacecodec.vector.base.steps import unbatched


def as_vec_env(envs: VectorEnv[Any, Any, Any]) -> VecEnv:
    """`envs` as a `VecEnv` of Stable-Baselines3. It must be a Gymnasium vector environment with same-step autoreset.

    If its wrappers have running statistics, the result is a `VecNormalize`, so that callbacks copy and save them.
    """
    if not isinstance(envs, VectorEnv):
        raise TypeError(f"`as_vec_env` needs a Gymnasium vector environment, got {show(envs)}")
    if (mode := autoreset_mode(envs)) is not AutoresetMode.SAME_STEP:
        raise ValueError(
            "Stable-Baselines3 needs the step that ends an episode to return the next one's first observation, and "
            f"takes every step for a real one. So it needs same-step autoreset, but the mode of {envs} is {mode}. "
            'Make it with autoreset_mode="SameStep", which `make_vec` takes in `vector_kwargs`.'
        )
    if hasattr(envs.unwrapped, "possible_agents") and not hasattr(envs.unwrapped, "num_agents"):
        raise TypeError(f"{envs} has results by agent. Put it in spacecodec.pettingzoo.AgentsAsEnvs first.")
    return VecStatistics(_Adapter(envs)) if has_statistics(envs) else _Adapter(envs)


class _Adapter(VecEnv):
    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        self.vector_env, self._base = envs, envs.unwrapped
        self._has_calls = getattr(self._base, "_has_calls", hasattr(self._base, "call"))
        self._applies_to_each = hasattr(self._base, "apply") and not isinstance(self._base, ConcatVectorEnv)
        # Copies, since VecNormalize rewrites the leaves of a Dict.
        super().__init__(envs.num_envs, snapshot(envs.single_observation_space), snapshot(envs.single_action_space))
        self.metadata = {**envs.metadata, **self.metadata}
        # Here a batch of actions that are not arrays is a list with one for each environment.
        self._nested_actions = None if kind(self.action_space) in ARRAYS else compile_space(self.action_space)
        self._last_infos, self._actions = LastInfos(envs), None
        self._agents: Any = getattr(self._base, "possible_agents", None)
        self._masks: Any = None
        self._games: Any = getattr(self._base, "_base", None) if self._agents else None
        if self._games and _has_mask(getattr(next(iter(self._games.single_observation_space.values())), "spaces", 0)):
            self._games._collector.masks = []
        self._is_evaluated, self._is_ours = False, isinstance(self._base, CommonMethods)

    def reset(self) -> VecEnvObs:
        observations, infos = self.vector_env.reset(seed=self._seed_argument(), options=self._options_argument())
        self.reset_infos = unbatched(infos, self.num_envs, self._is_ours)
        self._last_infos.note_reset(self.reset_infos)
        self._note_masks(infos)
        self._reset_seeds()
        self._reset_options()
        return self._kept(observations)

    def _seed_argument(self) -> Any:
        """A vector environment that is not made of single ones may take only an integer, and adds each one's index."""
        seeds = [None if seed is None else int(seed) for seed in self._seeds]
        return seeds if self._has_calls and seeds != [None] * self.num_envs else seeds[0]

    def _options_argument(self) -> Any:
        options = [own or None for own in self._options]
        if all(own is options[0] or data_equivalence(own, options[0], exact=True) for own in options):
            return options[0]
        if not hasattr(self._base, "apply"):
            raise ValueError(f"{type(self._base).__name__} takes one dict of options for all of its environments")
        return options

    def step_async(self, actions: Any) -> None:
        self._actions = actions if self._nested_actions is None else self._nested_actions.stack(list(actions))

    def step_wait(self) -> VecEnvStepReturn:
        actions, self._actions = self._actions, None
        if actions is None:
            raise NoAsyncCallError("Calling `step_wait` without any prior call to `step_async`.", "step")
        observations, rewards, terminations, truncations, batched = self.vector_env.step(actions)
        self._note_masks(batched)
        terminations, truncations = (to_numpy(flags).astype(bool) for flags in (terminations, truncations))
        infos, dones = unbatched(batched, self.num_envs, self._is_ours), terminations | truncations
        for env_id in np.flatnonzero(dones).tolist():
            infos[env_id], self.reset_infos[env_id] = self._last_infos.split(infos[env_id])
            if self._is_evaluated and "restarted" not in infos[env_id]:  # which would wait for an agent that never acts
                infos[env_id].setdefault("episode", {"r": 0.0, "l": 0, "t": 0.0})
        for info, is_cut_short in zip(infos, (truncations & ~terminations).tolist(), strict=True):
            info["TimeLimit.truncated"] = is_cut_short
        return self._kept(observations), to_numpy(rewards).astype(np.float32), dones, infos

    def _note_masks(self, infos: Any) -> None:
        """PettingZoo's environments have an agent's mask in its observation or its info, and no method for it."""
        if self._games and (masks := self._games._collector.masks):
            self._masks = [row for game in zip(*masks, strict=True) for row in game]
        elif self._agents:
            self._masks = infos["action_mask"] if _has_mask(infos) else None

    def _kept(self, observations: Any) -> VecEnvObs:
        """Stable-Baselines3 reads a batch after the next step."""
        observations = observations if getattr(self._base, "copy", True) else deepcopy(observations)
        return OrderedDict(observations) if type(observations) is dict else observations

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Sequence[Any]:
        return list(self.vector_env.render() or [None] * self.num_envs)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        ids = _calls.chosen(indices, self.num_envs)
        if isinstance(self._base, ConcatVectorEnv) and attr_name != "render_mode" and not self._has_calls:
            each = zip(self._base.apply(_calls.get_attr, attr_name), self._base.shards, strict=True)
            values = [value for value, rows in each for _ in rows]
            return [values[env_id] for env_id in ids]
        if attr_name == "render_mode" or not self._has_calls:
            return [getattr(self.vector_env if attr_name == "render_mode" else self._base, attr_name)] * len(ids)
        if self._reaches_each():
            return self._run(ids, _calls.get_attr, attr_name)
        if not all(self._call_all("has_wrapper_attr", attr_name)):  # an error there would end Gymnasium's workers
            raise AttributeError(f"the environments have no attribute {attr_name!r}")
        values = self._call_all("get_wrapper_attr", attr_name)
        return [values[env_id] for env_id in ids]

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == "action_masks" and self._masks is not None:
            return True
        if self._reaches_each():
            return all(self._run(list(range(self.num_envs)), _calls.has_attr, attr_name))
        return super().has_attr(attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        ids = _calls.chosen(indices, self.num_envs)
        if method_name == "action_masks" and self._agents:
            if self._masks is not None and not all(self._run(ids, _calls.has_attr, method_name)):
                return [self._masks[env_id] for env_id in ids]
            games = self._run(ids, _calls.env_method, method_name, method_args, method_kwargs)
            return [self._own_mask(masks, row % len(self._agents)) for masks, row in zip(games, ids, strict=True)]
        if self._reaches_each():
            return self._run(ids, _calls.env_method, method_name, method_args, method_kwargs)
        if ids != list(range(self.num_envs)) or not self._has_calls:
            raise NotImplementedError(
                f"{type(self._base).__module__}.{type(self._base).__name__} cannot make a call in the environments "
                f"{ids} alone. spacecodec.vector.AsyncVectorEnv can, and ConcatVectorEnv reaches its shards by `apply`."
            )
        return self._call_all(method_name, *method_args, **method_kwargs)

    def _own_mask(self, masks: Any, position: int) -> Any:
        """Of a game's masks, by agent, in the agents' order, or one for all. An absent agent may take any action."""
        agents, size = self._agents, flatdim(self.action_space) * (1 + isinstance(self.action_space, MultiBinary))
        if isinstance(masks, Mapping):
            return masks.get(agents[position], np.ones_like(next(iter(masks.values()))))
        if np.size(masks) != size * (len(agents) if np.ndim(masks) > 1 or np.size(masks) > size else 1):
            raise ValueError(
                f"`action_masks` gave the shape {np.shape(masks)} for the agents {show(agents)}. Give a dict by agent."
            )
        return np.reshape(masks, (-1, size))[position if np.size(masks) > size else 0]

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        """An evaluation trusts `info["episode"]` only under a Monitor, so a wrapper that gives it counts as one."""
        ids = _calls.chosen(indices, self.num_envs)
        if wrapper_class is Monitor and "episode" in self._last_infos.stats_keys:
            self._is_evaluated = hasattr(self._base, "possible_agents")
            return [True] * len(ids)
        if self._reaches_each():
            return self._run(ids, is_wrapped, wrapper_class)
        texts = self._call_all("__str__") if self._has_calls else [""] * self.num_envs
        return [f"<{wrapper_class.__name__}<" in texts[env_id] for env_id in ids]  # all that can be had of them

    def _reaches_each(self) -> bool:
        return self._applies_to_each or isinstance(self._base, SyncVectorEnv)

    def _run(self, ids: list[int], function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """These calls are no concern of the vector wrappers, and Gymnasium's do not pass them on."""
        base: Any = self._base
        if isinstance(base, SyncVectorEnv):
            return [function(base.envs[env_id], *arguments) for env_id in ids]
        return _calls.once_each(ids, lambda distinct: base.apply(function, *arguments, env_ids=distinct))

    def _call_all(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        base: Any = self._base
        return list(base.call(name, *args, **kwargs))


def _has_mask(batch: Any) -> bool:
    return isinstance(batch, dict) and "action_mask" in batch
