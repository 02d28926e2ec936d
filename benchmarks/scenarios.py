"""Speed and memory in real use: python -m benchmarks.scenarios [--once] [NAME ...]

Prints each figure beside its goal, and exits with 1 if one is missed. `--once` only checks that all of it runs.
"""

import argparse
import itertools
import statistics
import sys
import time
from contextlib import ExitStack, closing
from functools import partial

import gymnasium
import numpy as np
import psutil
from gymnasium.vector import AsyncVectorEnv as Theirs
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

import spacecodec
from benchmarks import stacks, timing
from benchmarks.timing import stepping
from benchmarks.workloads import (
    SPACES,
    WORKLOADS,
    Playback,
    Sleeper,
    Spinner,
    Waiter,
    batched_cartpole,
    cartpole,
    pendulum,
    pong,
    pursuit,
    sensors,
    small_pong,
    spread,
)
from examples.evaluation import Reach, policy
from spacecodec._os.cores import usable_cores
from spacecodec._os.platform import SYSTEM
from spacecodec.evaluation import evaluate
from spacecodec.vector import AsyncVectorEnv, make_vec
from spacecodec.wrappers import FlattenObservation, FrameStackObservation


def evaluate_by_hand(envs, policy, episodes):
    """It takes whatever is ready, so no environment waits for another."""
    seeds, playing, returns = iter(range(episodes)), np.zeros(envs.num_envs, int), np.zeros(episodes)

    def start_episodes(idle_ids):
        for env_id, playing[env_id] in zip(idle_ids, seeds, strict=False):
            envs.send_reset([env_id], seed=[playing[env_id]])

    start_episodes(range(envs.num_envs))
    while len(envs.pending_ids):
        steps = envs.recv(max(1, len(envs.ready_ids)))
        returns[playing[steps.env_ids]] += steps.rewards
        ended = steps.terminations | steps.truncations
        envs.send(policy(steps.observations[~ended]), steps.env_ids[~ended])
        start_episodes(steps.env_ids[ended])
    return returns


class Scenarios:
    """Each public method yields a description, a figure, and the least and the most that it may be."""

    def __init__(self, stack, once):
        self._stack, self._once = stack, once
        self._rounds, self._seconds = (1, 0) if once else (15, 0.2)

    def _open(self, envs):
        return self._stack.enter_context(closing(envs))

    def _ratio(self, function, baseline):
        return timing.ratio(function, baseline, self._rounds, self._seconds)

    def _steps_ratio(self, envs, baseline):
        with closing(envs), closing(baseline):
            return self._ratio(stepping(envs), stepping(baseline))

    def cartpoles(self):
        """The goal is that of the portable backend: run it in build/test-portable."""
        figure = self._steps_ratio(AsyncVectorEnv([cartpole] * 8), Theirs([cartpole] * 8))
        yield f"8 CartPoles on the {SYSTEM} backend, against Gymnasium", figure, 3, None

    def cores(self):
        heavy = {"cartpole-256": [cartpole] * 256, "cheetah-64": WORKLOADS["cheetah-16"] * 4}
        for name, env_fns in {**heavy, "cameras-16": WORKLOADS["cameras-16"]}.items():
            env_fns = env_fns[:2] if self._once else env_fns
            for workers in (count for count in (2, 4, 8, 16) if count <= min(usable_cores(), len(env_fns))):
                figure = self._steps_ratio(*[AsyncVectorEnv(env_fns, num_workers=count) for count in (workers, 1)])
                yield f"{name} on {workers} workers, against one", figure, 1, None

    def infos(self):
        env_fns = [partial(Playback, with_infos=True)] * 16
        yield "13 infos, against Gymnasium", self._steps_ratio(AsyncVectorEnv(env_fns), Theirs(env_fns)), 5, None

    def pipes(self):
        for name, env_fns in WORKLOADS.items():
            env_fns = env_fns[:2] if self._once else env_fns
            for shared in [False] if name.startswith("minigrid") else [False, True]:
                figure = self._steps_ratio(AsyncVectorEnv(env_fns, False), Theirs(env_fns, shared))
                yield f"pipes on {name}, against Gymnasium's {'shared memory' if shared else 'pipes'}", figure, 1, None

    def calls(self):
        ours, theirs = (self._open(cls([cartpole] * 8)) for cls in (AsyncVectorEnv, Theirs))
        figure = self._ratio(partial(ours.call, "gravity"), partial(theirs.call, "gravity"))
        yield "a call, against Gymnasium", figure, 1, None

        def loop(envs):
            step = stepping(envs)
            return lambda: (step(), envs.call("gravity"))

        yield "a step and a call, against Gymnasium", self._ratio(loop(ours), loop(theirs)), 1, None

    def learner(self):
        steps = [stepping(self._open(cls([cartpole] * 16))) for cls in (AsyncVectorEnv, Theirs)]
        import torch

        def times(step, policy):
            thinking, start = [], time.perf_counter()
            for _ in range(1 if self._once else 100):
                observations = torch.from_numpy(step()[0])
                before = time.perf_counter()
                with torch.no_grad():
                    policy(observations)
                thinking.append(time.perf_counter() - before)
            return statistics.mean(thinking), time.perf_counter() - start

        for width in (64, 256, 1024):
            sizes = [(4, width), (width, width), (width, width), (width, 2)]
            policy = torch.nn.Sequential(*[torch.nn.Linear(*size) for size in sizes])
            ratios = np.median(
                [np.divide(*[times(step, policy) for step in steps]) for _ in range(self._rounds)], axis=0
            )
            yield f"time of a torch policy {width} wide, as a share of that beside Gymnasium", ratios[0], None, 1.05
            yield "  the whole loop, against Gymnasium", 1 / ratios[1], 1, None

    def sleepers(self):
        step, theirs = (
            stepping(self._open(cls([partial(Sleeper, 0.005, 0.005)] * 32))) for cls in (AsyncVectorEnv, Theirs)
        )
        figure = statistics.median(timing.rate(step, self._seconds) for _ in range(self._rounds)) * 0.005
        yield "32 environments that sleep 5 ms, as a share of the ideal rate", figure, 0.9, None
        yield "  against Gymnasium", self._ratio(step, theirs), 1, None

    def first_ready(self):
        lock_step, envs = (self._open(AsyncVectorEnv([partial(Sleeper, 0.001, 0.02)] * 16)) for _ in range(2))
        envs.reset(seed=0)
        envs.send(np.zeros(16, int))
        figure = timing.ratio(
            lambda: envs.send(np.zeros(4, int), envs.recv(4).env_ids),
            stepping(lock_step),
            self._rounds,
            2 * self._seconds,
        )
        envs.recv()
        yield "recv(4) of 16 uneven environments, against lock step", figure * 4 / 16, 3, None

    def halves(self):
        for name in ("cameras-16", "nested-64"):
            lock_step, envs = (self._open(AsyncVectorEnv(WORKLOADS[name], num_workers="auto")) for _ in range(2))
            envs.reset(seed=0)
            envs.send(np.zeros(envs.num_envs, int))
            half = np.zeros(envs.num_envs // 2, int)
            figure = self._ratio(lambda e=envs, a=half: e.send(a, e.recv(len(a)).env_ids), stepping(lock_step))
            envs.recv()
            yield f"half of {name} at a time, against lock step", figure / 2, 0.85, None

    def evaluation(self):
        cases = {
            "slow resets": ([partial(Reach, *(0, 0) if self._once else (0.5, 0.01))] * 8, policy, 50, None, 1),
            "8 CartPoles": ([cartpole] * 8, lambda batch: (batch[:, 2] > 0).astype(int), 200, "auto", 5),
        }
        for name, (env_fns, act, episodes, workers, turns) in cases.items():
            with AsyncVectorEnv(env_fns, num_workers=workers) as envs:
                plays = [partial(play, envs, act, episodes) for play in (evaluate, evaluate_by_hand)]
                figure = timing.ratio(*plays, 1 if self._once else 3 * turns, 0)
            yield f"`evaluate` with {name}, against send and recv by hand", figure, 0.9, None

    def stack(self):
        space = SPACES["nested"]()
        values = [space.sample() for _ in range(16)]
        figure = self._ratio(
            partial(spacecodec.stack, space, values), lambda: concatenate(space, values, create_empty_array(space, 16))
        )
        yield "`stack` of 16 nested values, against Gymnasium's concatenate", figure, 3, None

    def in_process(self):
        for name, env_fns in WORKLOADS.items():
            env_fns = env_fns[:2] if self._once else env_fns
            figure = self._steps_ratio(AsyncVectorEnv(env_fns, num_workers=0), SyncVectorEnv(env_fns))
            yield f"num_workers=0 on {name}, against SyncVectorEnv", figure, 5 if name == "nested-64" else 1, None

    def packing(self):
        few, many = (AsyncVectorEnv([cartpole] * count, num_workers="auto") for count in (32, 320))
        yield "cost of a step of one environment among 320, against 32", self._steps_ratio(few, many) / 10, None, 1

    def parent(self):
        def cpu_seconds(envs, actions):
            """The caller's own time for a step. It sleeps while the workers step, so that it does not spin."""
            start = time.thread_time()
            envs.step_async(actions)
            time.sleep(0.05)
            envs.step_wait()
            return time.thread_time() - start

        counts = (2, 4) if self._once else (128, 2176)
        both = [self._open(AsyncVectorEnv([cartpole] * count, num_workers="auto")) for count in counts]
        for envs in both:
            envs.reset(seed=0)
        turns = [[cpu_seconds(envs, np.zeros(envs.num_envs, int)) for envs in both] for _ in range(4 * self._rounds)]
        figure = 1e9 * statistics.median(many - few for few, many in turns) / (counts[1] - counts[0])
        yield "nanoseconds of the caller's CPU for one more CartPole in a step", figure, None, 100

    def shards(self):
        def sharded(count):
            return make_vec("CartPole-v1", count, "vector_entry_point")

        for count in (512, 4096, 32768):
            figure = self._steps_ratio(sharded(count), batched_cartpole(count))
            yield f"NumPy's CartPole of {count:,} in shards, against one process", figure, int(count > 4096), None
        envs = self._open(sharded(32768))
        yield "the caller's CPU time for a step of 32,768, against the codec alone", self._over_codec(envs), None, 2

        def cost(count):
            began = time.perf_counter()
            with sharded(count) as envs:
                envs.reset(seed=0)
                envs.step(np.zeros(count, int))
                memory = sum(psutil.Process(process.pid).memory_full_info().uss for process in envs.processes)
                return time.perf_counter() - began, memory

        ratios = np.median([np.divide(cost(327680), cost(32768)) for _ in range(self._rounds // 3 + 1)], axis=0)
        for name, figure in zip(("time to the first step", "memory of the workers"), ratios, strict=True):
            yield f"{name} with 327,680 rows, against 32,768", figure, None, 10

    def _over_codec(self, envs):
        """The codec writes the actions and copies a result out. Both sleep during a step, which cools the caches."""
        envs.reset(seed=0)
        actions, inward, outward = envs.action_space.sample(), envs.single_action_space, envs.single_observation_space
        requests, results = (spacecodec.allocate(space, envs.num_envs) for space in (inward, outward))
        columns = envs.step(actions)[1:4]

        def spent(*functions):
            start = time.thread_time()
            for function in functions:
                function()
            return time.thread_time() - start

        def turn():
            sending = spent(partial(envs.step_async, actions))
            time.sleep(0.01)
            ours = sending + spent(envs.step_wait)
            sending = spent(partial(spacecodec.write_batch, inward, actions, requests))
            envs.step_async(actions)
            time.sleep(0.01)
            codec = sending + spent(partial(spacecodec.read, outward, results, copy=True), *[c.copy for c in columns])
            envs.step_wait()
            return ours / codec

        return statistics.median(turn() for _ in range(5 * self._rounds))

    def lending(self):
        lent, copied = (self._open(AsyncVectorEnv(WORKLOADS["cameras-16"], num_workers="auto")) for _ in range(2))
        step = stepping(copied)
        self._loans = [step() for _ in range(3)]  # while these are held, no more is lent
        yield "cameras-16 with its batches lent, against copied", self._ratio(stepping(lent), step), 1.2, None

    def start_up(self):
        for context, count in [("fork", 32), ("spawn", 4)]:

            def start(cls, context=context, count=count):
                began = time.perf_counter()
                with closing(cls([cartpole] * count, context=context)) as envs:
                    envs.reset()
                    return time.perf_counter() - began

            figure = statistics.median(start(AsyncVectorEnv) / start(Theirs) for _ in range(self._rounds))
            yield f"start-up of {count} under {context}, as a share of Gymnasium's time", figure, None, 1

    def threads(self):
        """Run it on free-threaded Python too."""
        count, caller = 4 if self._once else 256, psutil.Process()

        def cost(**options):
            before, began = caller.memory_full_info().pss, time.perf_counter()
            with AsyncVectorEnv([Waiter] * count, **options) as envs:
                envs.reset()
                seconds = time.perf_counter() - began
                envs.step(np.zeros(count, int))
                every = [caller, *(psutil.Process(process.pid) for process in envs.processes)]
                return seconds, sum(each.memory_full_info().pss for each in every) - before

        shares = np.array([np.divide(cost(threads=True), cost()) for _ in range(self._rounds // 3 + 1)])
        yield f"start-up of {count} threads, as a share of that of processes", np.median(shares[:, 0]), None, 0.1
        yield "  their memory, before any of it can be reused", shares[0, 1], None, 0.1
        for name, env_fns in {"cartpole-64": [cartpole] * 64, "spinner-8": [Spinner] * 8}.items():
            both = [AsyncVectorEnv(env_fns, num_workers="auto", threads=threads) for threads in (True, False)]
            yield f"{name} in threads, against as many processes", self._steps_ratio(*both), 0, None

    def memory(self):
        for name, pool in [("nested", 0), ("cameras", 1)]:
            with AsyncVectorEnv([partial(Playback, name)] * 16) as envs:
                step = stepping(envs)
                for _ in range(20):
                    step()
                processes = [psutil.Process(), *(psutil.Process(process.pid) for process in envs.processes)]
                used = sum(each.pss for process in processes for each in process.memory_maps() if "memfd" in each.path)
            batch = spacecodec.nbytes(SPACES[name](), 16)
            figure = (used - pool * batch) / (1.25 * batch + 16 * 65536)
            yield f"shared memory for {name}, less {pool} spare batches, as a share of the budget", figure, None, 1

    def flatten(self):
        env_fns = WORKLOADS["nested-64"]
        wrappers = FlattenObservation, gymnasium.wrappers.vector.FlattenObservation
        figure = self._steps_ratio(*[wrap(AsyncVectorEnv(env_fns, num_workers="auto")) for wrap in wrappers])
        yield "a step of nested-64 under FlattenObservation, against Gymnasium's wrapper", figure, 20, None

    def wrappers(self):
        packed = partial(AsyncVectorEnv, num_workers="auto")
        cases = [("pendulum-16", [pendulum] * 16, 0.85), ("pendulum-64", [pendulum] * 64, 0.9)]
        for name, env_fns, goal in [*cases, ("cheetah-16", WORKLOADS["cheetah-16"], 0.9)]:
            for kind, envs, least in [
                ("our five wrappers", stacks.ours(packed(env_fns)), goal),
                ("Gymnasium's vector wrappers", stacks.gymnasiums(packed(env_fns)), 0),
                ("wrappers round each environment", packed([partial(stacks.inside, each) for each in env_fns]), 0),
            ]:
                figure = self._steps_ratio(envs, packed(env_fns))
                yield f"{name} under {kind}, as a share of the bare rate", figure, least, None

    def frame_stack(self):
        packed, count = partial(AsyncVectorEnv, num_workers="auto"), 2 if self._once else 8
        for frames, make in {"raw": pong, "84x84": small_pong}.items():
            inside = packed([lambda make=make: gymnasium.wrappers.FrameStackObservation(make(), 4)] * count)
            figure = self._steps_ratio(FrameStackObservation(packed([make] * count), 4), inside)
            yield f"stacks of 4 {frames} frames of Pong, against stacking inside each environment", figure, 1, None

    def growth(self):
        def operations(leaves, slots):
            space = sensors(leaves)
            buffer = spacecodec.allocate(space, slots)
            source, target = np.ones((2, buffer.nbytes), np.uint8)
            return {
                "a plain copy of a batch's bytes": partial(np.copyto, target, source),
                "compile": partial(spacecodec.Codec, space),
                "write": partial(spacecodec.write, space, space.sample(), buffer, 0),
                "write_batch": partial(
                    spacecodec.write_batch, space, spacecodec.read(space, buffer, copy=True), buffer
                ),
            }, buffer.nbytes

        small, size = operations(100, 100)
        for grown, (large, larger_size) in {"leaves": operations(1000, 100), "slots": operations(100, 1000)}.items():
            for name in small:
                figure, most = self._ratio(small[name], large[name]), np.inf if "plain copy" in name else 20
                yield f"time of {name} with 1,000 {grown}, against 100", figure, None, most
            yield f"bytes with 1,000 {grown}, against 100", larger_size / size, None, 10.1

    def sb3(self):
        from stable_baselines3.common.vec_env import SubprocVecEnv as Original

        from spacecodec.sb3 import SubprocVecEnv

        both = [self._open(cls([cartpole] * 8, "fork")) for cls in (SubprocVecEnv, Original)]
        for envs in both:
            envs.reset()
        figure = self._ratio(*[partial(envs.step, np.arange(8) % 2) for envs in both])
        yield "SubprocVecEnv on 8 CartPoles, against the original", figure, 3, None

    def tianshou(self):
        from tianshou.env import SubprocVectorEnv as Original

        from spacecodec.tianshou import SubprocVectorEnv

        def loop(envs):
            envs.seed(0)
            return lambda: timing.step_tianshou(envs, np.arange(8) % 2)

        figure = self._ratio(*[loop(self._open(cls([cartpole] * 8))) for cls in (SubprocVectorEnv, Original)])
        yield "SubprocVectorEnv on 8 CartPoles, against Tianshou's", figure, 3, None

    def agents(self):
        import supersuit

        from spacecodec.pettingzoo import AgentsAsEnvs, ParallelVectorEnv

        for name, make, count in [("spread-16", spread, 16), ("pursuit-8", pursuit, 8)]:
            count = 2 if self._once else count
            ours = AgentsAsEnvs(ParallelVectorEnv([make] * count, num_workers="auto", autoreset_mode="SameStep"))
            one = supersuit.pettingzoo_env_to_vec_env_v1(make())
            theirs = supersuit.concat_vec_envs_v1(one, count, num_cpus=len(ours.envs.processes))
            steps = [self._rows_stepping(self._open(envs), ours.single_action_space) for envs in (ours, theirs)]
            yield f"AgentsAsEnvs on {name}, against SuperSuit with as many processes", self._ratio(*steps), 1, None

    def _rows_stepping(self, envs, space):
        """SuperSuit's `action_space` is that of one row."""
        envs.reset(seed=0)
        actions = itertools.cycle(np.random.default_rng(0).integers(space.n, size=(61, envs.num_envs)))
        return lambda: envs.step(next(actions))


def main():
    names = [name for name in vars(Scenarios) if not name.startswith("_")]
    names.sort(
        key=lambda name: name in ("in_process", "learner", "agents", "sb3", "tianshou")
    )  # last, as what they load slows a fork
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    parser.add_argument("--once", action="store_true")
    args, missed = parser.parse_args(), False
    timing.settle_allocator()
    for name in args.names or names:
        with ExitStack() as stack:
            for description, figure, least, most in getattr(Scenarios(stack, args.once), name)():
                is_met = figure >= least if most is None else figure <= most
                missed |= not is_met
                goal = f"at least {least}" if most is None else f"at most {most}"
                print(f"{description}: {figure:.2f} ({goal}){'' if is_met else '  MISSED'}", flush=True)
    return int(missed and not args.once)


if __name__ == "__main__":
    sys.exit(main())
