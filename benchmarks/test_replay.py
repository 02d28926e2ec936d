"""spacecodec.replay, on a buffer that is full."""

import numpy as np
import pytest

import spacecodec
from benchmarks.replays import LENGTH, SPACES, Ours
from tests.helpers import assert_same

CAPACITIES = {"box": 320_000, "nested": 320_000, "atari": 16_000}
pytestmark = pytest.mark.parametrize("name", CAPACITIES)


def full(name, ranked=False):
    return Ours(SPACES[name](), CAPACITIES[name], stack=4 if name == "atari" else None).build(ranked).fill()


def check(ours, batch):
    """An id tells the step and the environment, and an environment's steps all lead to one observation."""
    steps, env_ids = np.divmod(batch.ids, ours.num_envs)
    newest = batch.next_observations[:, -1] if ours.stack else batch.next_observations
    assert_same(newest, spacecodec.take(ours.space, ours.batch, env_ids))
    assert_same(batch.terminations, (steps + env_ids * LENGTH // ours.num_envs) % LENGTH == LENGTH - 1)


def test_replay_add(timed, name):
    timed((ours := full(name)).add)
    check(ours, ours.draw())


def test_replay_draw(timed, name):
    check(ours := full(name), timed(ours.draw))


def test_replay_priority(timed, name):
    check(ours := full(name, ranked=True), timed(ours.draw_by_priority))
