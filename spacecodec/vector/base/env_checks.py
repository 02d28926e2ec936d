"""Things that are taken for a Gymnasium environment by mistake, and what to do instead."""

from __future__ import annotations

from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from spacecodec._codec.compile import check_size
from spacecodec._codec.messages import show
from spacecodec._engine import factory_advice

AGENTS_ADVICE = "For results by agent, use a PettingZoo ParallelEnv in spacecodec.pettingzoo.ParallelVectorEnv"
OLD_API_ADVICE = (
    "This looks like the old Gym API. In Gymnasium's, `reset(*, seed=None, options=None)` returns (observation, info) "
    "and `step` returns (observation, reward, terminated, truncated, info). Update the environment, or wrap it in "
    "`shimmy.GymV21CompatibilityV0(env=env)`"
)
_OLD_API_SIGNS = (
    "reset() got an unexpected keyword argument 'seed'",
    "reset() got an unexpected keyword argument 'options'",
    "not enough values to unpack (expected 5, got 4)",
    "has no attribute 'render_mode'",
)


def check_is_env(env: Any) -> None:
    """`env` is what one of `env_fns` returned."""
    if isinstance(env, type) or not hasattr(env, "step"):
        raise TypeError(f"one of env_fns returned {show(env)}, which is not an environment. {factory_advice(env)}")


def check_env(env: Any) -> None:
    check_is_env(env)
    if isinstance(env, VectorEnv) and env.num_envs > 1:
        raise TypeError(f"one of env_fns returned a vector environment of {env.num_envs}. {factory_advice(env)}")
    if any(cls.__module__.startswith("pettingzoo.") for cls in type(env).__mro__) and callable(env.observation_space):
        raise TypeError(
            f"{type(env).__name__} is a PettingZoo environment, with spaces and results for each agent. Wrap it in "
            "spacecodec.pettingzoo.ParallelVectorEnv, which takes the same env_fns and arguments."
        )


def check_space(space: object, name: str) -> None:
    check_size(space)
    if not isinstance(space, gymnasium.Space) and any(cls.__module__.startswith("gym.") for cls in type(space).__mro__):
        raise TypeError(
            f"the environment's {name} is one of the old Gym's, and not Gymnasium's. Update the environment, or wrap "
            "it in `shimmy.GymV21CompatibilityV0(env=env)`, or in `GymV26CompatibilityV0` if it is for Gym 0.26."
        )


def explain(error: Exception, env: object) -> None:
    """Add advice to an environment's exception, if it comes from the environment's being of another kind."""
    if type(error) not in (AssertionError, AttributeError, TypeError, ValueError):
        return
    if str(error).endswith(_OLD_API_SIGNS):
        error.args = (f"{error}. {OLD_API_ADVICE}.",)
    elif isinstance(env, VectorEnv):  # of one environment, which works if its actions are arrays
        error.args = (f"{error}. One of env_fns returned a vector environment. {factory_advice(env)}",)


def wrong_result(method: str, result: object) -> ValueError:
    got = f"{len(result)} values" if isinstance(result, tuple) else show(result)
    return ValueError(f"the environment's `{method}` returned {got}. {OLD_API_ADVICE}.")
