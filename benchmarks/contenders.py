"""One contender on one workload, in a process of its own: python -m benchmarks.contenders NAME SETTING WORKLOAD

For each number of seconds on its input, it steps that long and prints the environment steps a second. It may run
in a peer's own virtual environment, so each library is imported only where it is used.
"""

import ast
import itertools
import os
import sys
import tempfile
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks.timing import rate, stepping
from benchmarks.workloads import WORKLOADS

# EnvPool has its own rewrites of these. Its Pong is set to what ALE/Pong-v5 does.
ENVPOOL_TASKS = {
    "cartpole": ("CartPole-v1", {}),
    "cheetah": ("HalfCheetah-v5", {}),
    "minigrid": ("MiniGrid-DoorKey-8x8-v0", {}),
    "pong": (
        "Pong-v5",
        {
            "stack_num": 1,
            "img_height": 210,
            "img_width": 160,
            "gray_scale": False,
            "noop_max": 1,
            "use_fire_reset": False,
            "repeat_action_probability": 0.25,
        },
    ),
}


def batches(space, size):
    space.seed(0)
    return itertools.cycle([np.array([space.sample() for _ in range(size)]) for _ in range(61)])


def without_mission(env_fn):
    """Stable-Baselines3 and PufferLib cannot batch MiniGrid's strings, so they are spared them."""
    env = env_fn()
    keys = list(getattr(env.observation_space, "keys", tuple)())
    return gym.wrappers.FilterObservation(env, ["direction", "image"]) if "mission" in keys else env


def spacecodec(workload, num_workers):
    from spacecodec.vector import AsyncVectorEnv

    return stepping(AsyncVectorEnv(WORKLOADS[workload], num_workers=num_workers)), len(WORKLOADS[workload])


def gymnasium(workload, mode):
    env_fns = WORKLOADS[workload]
    make_async = partial(gym.vector.AsyncVectorEnv, shared_memory="minigrid" not in workload)
    return stepping((make_async if mode == "async" else gym.vector.SyncVectorEnv)(env_fns)), len(env_fns)


def stable_baselines3(workload, _):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    def flat_if_nested(env_fn):  # it takes only one level of nesting
        return gym.wrappers.FlattenObservation(env_fn()) if "nested" in workload else without_mission(env_fn)

    envs = SubprocVecEnv([partial(flat_if_nested, env_fn) for env_fn in WORKLOADS[workload]], "fork")
    envs.reset()
    actions = batches(envs.action_space, envs.num_envs)
    return lambda: envs.step(next(actions)), envs.num_envs


def pufferlib(workload, setting):
    os.chdir(tempfile.mkdtemp())  # importing it leaves a link in the working directory
    from pufferlib import emulation, vector

    def make(buf=None, seed=None):
        return emulation.GymnasiumPufferEnv(env=without_mission(env_fns[0]), buf=buf)

    env_fns, (workers, groups) = WORKLOADS[workload], setting
    size = len(env_fns) // groups
    envs = vector.make(
        make, backend=vector.Multiprocessing, num_envs=len(env_fns), num_workers=workers, batch_size=size, overwork=True
    )
    envs.reset()
    actions = batches(envs.single_action_space, size)
    return lambda: envs.step(next(actions)), size


def envpool(workload, _):
    import envpool

    task, options = ENVPOOL_TASKS[workload.partition("-")[0]]
    size = len(WORKLOADS[workload])
    envs = envpool.make_gymnasium(task, num_envs=size, **options)
    envs.reset()
    actions = batches(envs.action_space, size)
    return lambda: envs.step(next(actions)), size


def limit(workload, cores):
    """One core's share of the environments, in a bare loop."""
    envs = [env_fn() for env_fn in WORKLOADS[workload][::cores]]
    actions = itertools.cycle([envs[0].action_space.sample() for _ in range(61)])
    over = [True] * len(envs)

    def step():
        for i, env in enumerate(envs):
            if over[i]:
                env.reset()
                over[i] = False
            else:
                result = env.step(next(actions))
                over[i] = result[2] or result[3]

    return step, len(envs)


if __name__ == "__main__":
    name, setting, workload = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # simulators print
    step, size = globals()[name](workload, ast.literal_eval(setting))
    for line in sys.stdin:
        print(size * rate(step, float(line)), file=answers)
