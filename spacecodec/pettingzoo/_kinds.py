"""What is taken for a PettingZoo parallel environment by mistake, and what to do instead."""

from __future__ import annotations

from typing import Any

from pettingzoo import AECEnv

from spacecodec._codec.messages import show
from spacecodec.pettingzoo._layout import INFO_KEYS
from spacecodec.vector._kinds import check_is_env


def check_env(env: Any) -> None:
    name = type(env).__name__
    check_is_env(env)
    if isinstance(env, AECEnv):
        raise TypeError(
            f"{name} is an AEC environment, whose agents take turns. Make it with `parallel_env()` in place of "
            "`env()`, or convert it with `pettingzoo.utils.conversions.aec_to_parallel`."
        )
    if not callable(getattr(env, "observation_space", None)):
        raise TypeError(f"{name} is no PettingZoo ParallelEnv. For Gymnasium's, use spacecodec.vector.AsyncVectorEnv.")
    agents = list(getattr(env, "possible_agents", ()))
    if not agents or len(set(agents)) < len(agents):
        raise ValueError(f"{name} must list every agent once in `possible_agents`, but has {show(agents)}.")
    if taken := [agent for agent in agents if agent in INFO_KEYS]:
        raise ValueError(f"An agent cannot be named {taken[0]!r}: the infos have {list(INFO_KEYS)} beside the agents.")
