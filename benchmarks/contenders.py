"""One contender on one workload, in a process of its own: python -m benchmarks.contenders NAME SETTING WORKLOAD

For each number of seconds on its input, it steps that long and prints the environment steps a second. It may run
in a peer's own virtual environment, so each library is imported only where it is used. With `ppo-` before the
workload's name, it trains there.
"""

import ast
import itertools
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from benchmarks.timing import rate, settle_allocator, step_tianshou
from benchmarks.workloads import BATCHED, WORKLOADS, batched_cartpole

# EnvPool has its own rewrites of these. Its Pong is set to what ALE/Pong-v5 does.
ENVPOOL_TASKS = {
    "batched": ("CartPole-v1", {}),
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


class Contender(NamedTuple):
    """A vector environment that has been reset, and resets each environment whose episode ends."""

    step: Callable
    action_space: gym.Space
    size: int
    outcome: Callable = lambda result: (result[0], result[1], result[2] | result[3])
    """Picks the observations, the rewards and the ends of episodes out of what `step` returns."""
    has_wrappers: bool = False
    """Whether, for training, its library's own five wrappers are round it."""


def without_mission(env_fn):
    """Most peers cannot batch MiniGrid's strings, so they are spared them."""
    env = env_fn()
    keys = list(getattr(env.observation_space, "keys", tuple)())
    return gym.wrappers.FilterObservation(env, ["direction", "image"]) if "mission" in keys else env


def plain_env_fns(workload):
    """For the peers that take only one level of nesting."""

    def make(env_fn):
        return gym.wrappers.FlattenObservation(env_fn()) if "nested" in workload else without_mission(env_fn)

    return [partial(make, env_fn) for env_fn in WORKLOADS[workload]]


def of_gymnasium(envs, wrap, trains):
    envs = wrap(envs) if trains else envs
    envs.reset(seed=0)
    return Contender(envs.step, envs.single_action_space, envs.num_envs, has_wrappers=True)


def spacecodec(workload, num_workers, trains):
    from benchmarks import stacks
    from spacecodec.vector import AsyncVectorEnv

    return of_gymnasium(AsyncVectorEnv(WORKLOADS[workload], num_workers=num_workers), stacks.ours, trains)


def gymnasium(workload, mode, trains):
    from benchmarks import stacks

    make_async = partial(gym.vector.AsyncVectorEnv, shared_memory="minigrid" not in workload)
    envs = (make_async if mode == "async" else gym.vector.SyncVectorEnv)(WORKLOADS[workload])
    return of_gymnasium(envs, stacks.gymnasiums, trains)


def stable_baselines3(workload, _, trains):
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecMonitor, VecNormalize

    envs = SubprocVecEnv(plain_env_fns(workload), "fork")
    envs, space = VecNormalize(VecMonitor(envs)) if trains else envs, envs.action_space
    envs.reset()
    step = (lambda actions: envs.step(np.clip(actions, space.low, space.high))) if trains else envs.step
    return Contender(step, space, envs.num_envs, lambda result: result[:3], has_wrappers=True)


def tianshou(workload, name, _):
    from tianshou import env

    envs = getattr(env, name)([partial(without_mission, env_fn) for env_fn in WORKLOADS[workload]])
    envs.reset()
    return Contender(partial(step_tianshou, envs), envs.action_space[0], len(envs))


def torchrl(workload, workers, _):
    import torch
    from torchrl.envs import GymWrapper, ParallelEnv, SerialEnv

    def make():
        env = env_fns[0]()
        if workload.startswith("cameras"):  # it adds keys to an observation's dict, and these are used again
            env = gym.wrappers.TransformObservation(env, dict, None)
        return GymWrapper(env, categorical_action_encoding=True)

    def step(actions):
        nonlocal current
        current["action"] = torch.from_numpy(actions.reshape(shape))
        result, current = envs.step_and_maybe_reset(current)
        return result

    def outcome(result):
        rewards, dones = (result["next", key].numpy().reshape(size) for key in ("reward", "done"))
        return current["observation"].numpy().reshape(size, -1), rewards, dones

    torch.set_num_threads(1)
    env_fns = plain_env_fns(workload)
    size, space = len(env_fns), env_fns[0]().action_space
    make_share = make if workers == size else partial(SerialEnv, size // workers, make)
    envs = ParallelEnv(workers, make_share, mp_start_method="fork")
    current, shape = envs.reset(), (*envs.batch_size, *space.shape)
    return Contender(step, space, size, outcome)


def pufferlib(workload, setting, _):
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
    return Contender(envs.step, envs.single_action_space, size)


def envpool(workload, *_):
    import envpool

    task, options = ENVPOOL_TASKS[workload.partition("-")[0]]
    size = BATCHED.get(workload) or len(WORKLOADS[workload])
    envs = envpool.make_gymnasium(task, num_envs=size, **options)
    envs.reset()
    return Contender(envs.step, envs.action_space, size)


def batched(name, size, workers):
    """The libraries that can put a batched simulator in each worker, and Gymnasium with it in this process."""
    if name == "spacecodec":
        from spacecodec.vector import make_vec

        return of_gymnasium(make_vec("CartPole-v1", size, "vector_entry_point"), None, False)
    if name == "pufferlib":
        return pufferlib_batched(size, *workers)
    return of_gymnasium(batched_cartpole(size // workers if name == "limit" else size), None, False)


def pufferlib_batched(size, workers, groups):
    os.chdir(tempfile.mkdtemp())
    from pufferlib import PufferEnv, vector

    class Shard(PufferEnv):
        def __init__(self, buf=None, seed=None):
            self.env, self.num_agents = batched_cartpole(size // workers), size // workers
            self.single_observation_space = self.env.single_observation_space
            self.single_action_space = self.env.single_action_space
            super().__init__(buf)

        def reset(self, seed=None):
            self.observations[:] = self.env.reset(seed=seed)[0]
            return self.observations, []

        def step(self, actions):
            results = self.observations, self.rewards, self.terminals, self.truncations
            for result, batch in zip(results, self.env.step(actions), strict=False):
                result[:] = batch
            return *results, []

        def close(self):
            pass

    options = {"num_envs": workers, "num_workers": workers, "batch_size": workers // groups, "overwork": True}
    envs = vector.make(Shard, backend=vector.Multiprocessing, **options)
    envs.reset()
    return Contender(envs.step, envs.single_action_space, size // groups)


def stepping(contender):
    """A function that steps at random, and how many environment steps that is."""
    step, space, size = contender[:3]
    space.seed(0)
    pool, random = np.array([space.sample() for _ in range(4096)]), np.random.default_rng(0)
    actions = itertools.cycle([random.choice(pool, size) for _ in range(61)])
    return lambda: step(next(actions)), size


def training(contender):
    """A function that makes one update of PPO, and how many environment steps that is."""
    from benchmarks.training import HORIZON, Trainer, with_numpy_wrappers

    def step(actions):
        return contender.outcome(contender.step(actions))

    space, size = contender.action_space, contender.size
    trainer = Trainer(step if contender.has_wrappers else with_numpy_wrappers(step, space, size), space, size)
    return trainer.update, HORIZON * size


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


def prepare(name, setting, workload):
    if workload in BATCHED and name != "envpool":
        return stepping(batched(name, BATCHED[workload], setting))
    if name == "limit":
        return limit(workload, setting)
    trains = workload.startswith("ppo-")
    contender = globals()[name](workload.removeprefix("ppo-"), setting, trains)
    return training(contender) if trains else stepping(contender)


if __name__ == "__main__":
    name, setting, workload = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # simulators print
    settle_allocator()
    step, size = prepare(name, ast.literal_eval(setting), workload)
    for line in sys.stdin:
        print(size * rate(step, float(line)), file=answers)
