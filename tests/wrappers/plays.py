"""Random orders of calls, and what the tests of wrappers compare their results by."""

from copy import deepcopy
from functools import partial
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from hypothesis import strategies as st
from packaging.version import Version

from spacecodec import take, wrappers
from spacecodec.vector import AsyncVectorEnv
from tests.envs import Wanderer
from tests.helpers import assert_same

NUM_ENVS = 4
modes = st.sampled_from(AutoresetMode)

needs_current_gymnasium = pytest.mark.skipif(
    Version(gymnasium.__version__) < Version("1.4"),
    reason="the oracle is Gymnasium 1.4's wrapper, whose results have changed",
)


def wanderers(*spaces, inside=lambda env: env):
    return [lambda: inside(Wanderer(*spaces))] * NUM_ENVS


in_process = partial(AsyncVectorEnv, num_workers=0)


def ppo_stack(envs):
    envs = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(envs))
    return wrappers.ClipReward(wrappers.NormalizeReward(wrappers.NormalizeObservation(envs, clip=3)), -2, 2)


class Batch(NamedTuple):
    """What one call gave. `resets` marks the rows that the caller reset, and `new` those that a reset did not skip."""

    observations: object
    rewards: object
    terminations: object
    truncations: object
    infos: dict
    env_ids: np.ndarray
    resets: np.ndarray
    new: np.ndarray


def play(envs, seed, action_space=None, calls=40, lock_step=False, masks=True):
    """Makes calls in an order that `seed` decides, and yields each result.

    The caller then writes over what it was given, and checks that its own arguments are as they were.
    """
    random, everyone = np.random.default_rng(seed), np.arange(envs.num_envs)
    action_space = deepcopy(envs.single_action_space if action_space is None else action_space)
    batches = gymnasium.vector.utils.batch_space(action_space, envs.num_envs)
    batches.seed(seed)
    pending, ended = {}, set()

    def some(ids):
        return random.permutation(sorted(ids))[: random.integers(1, len(ids) + 1)]

    def start(method, ids, *more):
        actions = take(action_space, batches.sample(), ids)
        kept = deepcopy(actions)
        result = method(actions, *more)
        assert_same(actions, kept)
        return result

    def reset(ids, **arguments):
        mask = np.isin(everyone, ids)
        options = None if mask.all() else {"reset_mask": mask.copy()}
        if lock_step or random.random() < 0.5:
            observations, infos = envs.reset(options=options, **arguments)
        else:
            envs.reset_async(options=options, **arguments)
            observations, infos = envs.reset_wait()
        ended.difference_update(ids)
        return Batch(observations, None, None, None, infos, everyone, mask, mask)

    def stepped(results, ids):
        resets = np.array([pending.pop(env_id, False) for env_id in ids], bool)
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED:
            ended.difference_update(ids)
            ended.update(ids[results[2] | results[3]])
        return Batch(*results, ids, resets, np.ones(len(ids), bool))

    def call():
        idle = set(everyone) - set(pending)
        choices = (
            ["step"] * 5 if lock_step else ["step", "step", "halves", "send", "send", "recv", "recv", "send_reset"]
        )
        choice = random.choice([*choices, "reset"])
        if ended and (lock_step or choice in ("step", "halves")) and not pending:
            return reset(sorted(ended) if masks else everyone)
        if choice == "reset":
            ids = some(idle) if masks and idle and random.random() < 0.8 else everyone
            if len(ids) == len(everyone):
                pending.clear()
            return reset(ids)
        if choice == "send" and idle - ended:
            ids = some(idle - ended)
            start(envs.send, ids, ids)
            pending.update(dict.fromkeys(ids, False))
        elif choice == "send_reset" and idle:
            ids = some(idle)
            envs.send_reset(iter(ids))
            pending.update(dict.fromkeys(ids, True))
        elif pending:
            steps = envs.recv(env_ids=some(pending)) if choice == "recv" else envs.recv()
            return stepped(steps[:5], steps.env_ids)
        elif choice == "step":
            return stepped(start(envs.step, everyone), everyone)
        elif choice == "halves":
            start(envs.step_async, everyone)
            return stepped(envs.step_wait(), everyone)
        return None

    for number in range(calls):
        if batch := call() if number else reset(everyone, seed=seed):
            yield deepcopy(batch)
            if isinstance(envs, wrappers.Wrapper) and getattr(envs.unwrapped, "copy", True):
                scribble(batch[:5])


def scribble(value):
    if isinstance(value, np.ndarray) and value.dtype != object:
        value[...] = 1
    elif isinstance(value, (dict, tuple, np.ndarray)):
        for member in value.values() if isinstance(value, dict) else value:
            scribble(member)


def assert_close(actual, expected, tolerance=1e-5):
    """`assert_same`, but floats need agree only to rounding, and the times of episodes not at all."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected.keys() - {"t"}:
            assert_close(actual[key], expected[key], tolerance)
    elif isinstance(expected, (tuple, list)) or (isinstance(expected, np.ndarray) and expected.dtype == object):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(expected, (np.ndarray, np.floating)) and expected.dtype.kind == "f":
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance)
    else:
        assert_same(actual, expected)


def assert_same_plays(ours, theirs, seed, compare=assert_same, **options):
    for name in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
        assert repr(getattr(ours, name)) == repr(getattr(theirs, name)) or "PointSpace" in repr(getattr(ours, name))
    for pair in zip(play(ours, seed, **options), play(theirs, seed, **options), strict=True):
        compare(*pair)
