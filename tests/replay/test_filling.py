"""`start` and `add`, the memory that they use, and threads."""

import copy
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from spacecodec import EncodeError, LayoutError
from spacecodec.replay import ReplayBuffer
from tests.envs import nested_space, ragged_space
from tests.helpers import SANITIZED, assert_same, times
from tests.replay.oracle import NUMBER, counting, filled

PAIR = spaces.Dict(a=spaces.Box(0, 9, (2,), np.uint8), text=spaces.Text(9))
STEP = {
    "actions": [1, 1],
    "rewards": [1.0, 2.0],
    "next_observations": {"a": [[1, 1], [2, 2]], "text": ("x", "y")},
    "terminations": [False, False],
    "truncations": [False, False],
    "env_ids": [1, 0],
    "extras": {"value": [3, 4]},
}


def running():
    replay = ReplayBuffer(PAIR, spaces.Discrete(2), 3, 3, extras={"value": NUMBER}, seed=0)
    replay.start({"a": np.zeros((2, 2)), "text": ["", ""]}, [0, 1])
    replay.add(**STEP)
    return replay


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"actions": [1, 0.5]}, r"\['actions'\].*0\.5.*row 1"),
        ({"rewards": [[1, 2], [3, 4]]}, r"\['rewards'\]: expected shape \(\), got \(2,\)"),
        ({"rewards": [1, None]}, "rewards"),
        ({"next_observations": {"a": [[1, 1], [2, 300]], "text": "xy"}}, r"\['observations'\]\['a'\].*300"),
        ({"next_observations": {"a": np.ones((2, 2)), "text": ("x", 5)}}, r"\['text'\]: expected a str.*row 1"),
        ({"terminations": [0, 2]}, "terminations"),
        ({"truncations": [False]}, "truncations"),
        ({"env_ids": [1, 2]}, "Environment 2 has no episode"),
        ({"env_ids": [1, 1]}, "repeated"),
        ({"env_ids": [1, 3]}, "range"),
        ({"extras": None}, r"needs the extras \['value'\]"),
        ({"extras": {"value": [3, 4], "more": [5, 6]}}, r"needs the extras \['value'\]"),
    ],
)
def test_a_failed_add_changes_nothing_in_any_environment(wrong, message):
    replay, twin = running(), running()
    with pytest.raises(ValueError, match=message):
        replay.add(**{**STEP, **wrong})
    with pytest.raises(EncodeError, match="text"):
        replay.start({"a": np.ones((2, 2)), "text": ("x", None)}, [0, 1])
    for _ in range(2):
        assert_same(replay.sample(30, n_step=2), twin.sample(30, n_step=2))
        replay.add(**STEP)
        twin.add(**STEP)


def test_an_episode_that_has_ended_takes_no_more_steps():
    replay = counting(5, 3, length=3)
    with pytest.raises(ValueError, match="Environment 0 has no episode to add to. Give `start`"):
        replay.add(0, 0, 0, False, False)


def test_one_environment_may_leave_out_the_axis_of_the_batch():
    replay = ReplayBuffer(spaces.Box(0, 9, (2,)), spaces.Discrete(2), 1e3)
    replay.start([1, 2])
    replay.add(1, 0.1, np.array([3, 4]), True, 0)
    expected = np.float32([[1, 2]]), np.int64([1]), np.array([0.1]), np.float32([[3, 4]]), np.array([True])
    assert_same(replay.sample(1)[:5], expected)


def test_a_column_of_rewards_is_no_vector():
    replay = ReplayBuffer(NUMBER, NUMBER, 9, 2)
    replay.start([0, 0])
    replay.add(*[[[1], [1]]] * 5)
    assert_same(replay.sample(3).rewards, np.ones(3))


def test_a_target_has_the_shape_of_rewards_that_are_vectors():
    batch = filled(NUMBER, reward_shape=(4,))[0].sample(4, gamma=0.5)
    assert_same(batch.discounts * np.ones((4, 4)), np.repeat(0.5 * ~batch.terminations, 4).reshape(4, 4))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"capacity": 0}, "`capacity` must be from 1"),
        ({"capacity": 10**12}, "`capacity` must be from 1 to 1,000,000,000"),
        ({"num_envs": "2"}, "`num_envs` must be a whole number"),
        ({"extras": ["value"]}, "`extras` must be a dict"),
        ({"extras": {"value": float}}, r"\['value'\]: expected a Gymnasium space"),
        ({"action_space": 4}, "actions.*expected a Gymnasium space"),
    ],
)
def test_a_wrong_argument_is_named(wrong, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ReplayBuffer(**{"observation_space": NUMBER, "action_space": NUMBER, "capacity": 5, **wrong})


def test_a_copy_which_would_share_nothing_is_refused():
    with pytest.raises(TypeError, match="Use `save` and `load`"):
        copy.deepcopy(counting(5, 3))


def test_what_cannot_be_held_is_refused_with_its_size_and_its_largest_leaf(tmp_path):
    space = spaces.Dict(image=spaces.Box(0, 255, (1024, 1024), np.uint8), state=NUMBER)
    with pytest.raises(LayoutError, match=r"\(953\.7 TiB\), and RAM has .* observations\['image'\], .*`directory`"):
        ReplayBuffer(space, NUMBER, 10**9)
    with pytest.raises(LayoutError, match=r"953\.7 TiB\), and the disk of .* observations\['image'\]"):
        ReplayBuffer(space, NUMBER, 10**9, directory=tmp_path)


@pytest.mark.parametrize("space", [nested_space(), ragged_space(), spaces.Text(3000)], ids=["nested", "ragged", "long"])
def test_a_buffer_in_files_draws_the_same_and_leaves_none_behind(space, tmp_path):
    replay, oracle = filled(space, directory=tmp_path / "new" / "folder", calls=150)
    oracle.check_all(replay, n_step=2)
    del replay
    assert os.listdir(tmp_path / "new" / "folder") == []


@pytest.mark.needs("changes to a mapped file")
def test_the_directory_which_looks_empty_may_be_removed(tmp_path):
    replay = ReplayBuffer(NUMBER, NUMBER, 50, directory=tmp_path / "files")
    (tmp_path / "files").rmdir()
    for step in range(50):
        replay.start(step)
        replay.add(0, 0, step + 1, True, False)
    batch = replay.sample(99)
    assert_same(batch.next_observations, batch.ids + 1)


def test_a_signals_handler_may_add_while_the_buffer_grows():
    replay, zeros, interrupts = ReplayBuffer(NUMBER, NUMBER, 700, 100), np.zeros(100, int), []

    def play():
        replay.add(zeros, zeros, zeros + 8, zeros + 1, zeros)
        replay.start(zeros + 7)

    def interrupt(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "empty" and not interrupts:
            interrupts.append(event)
            replay.start(zeros + 7)
            play()

    replay.start(zeros + 7)
    sys.setprofile(interrupt)
    try:
        for _ in range(6):
            play()
    finally:
        sys.setprofile(None)
    batch = replay.sample(5000)
    assert (interrupts, set(batch.observations), set(batch.next_observations)) == (["call"], {7}, {8})


def resident():
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


@pytest.mark.needs("page tables")
@pytest.mark.skipif(SANITIZED, reason="the sanitizer keeps what is freed")
@pytest.mark.parametrize(("length", "in_files", "frames"), [(1000, False, 1), (1, False, 2), (1, True, 0)])
def test_each_observation_is_stored_once(length, in_files, frames, tmp_path):
    frame, before = np.ones((2, 100_000), np.uint8), resident()
    space = spaces.Box(0, 1, (100_000,), np.uint8)
    replay = ReplayBuffer(space, NUMBER, 1000, 2, directory=tmp_path if in_files else None)
    for step in range(1500):
        if step % length == 0:
            replay.start(frame)
        replay.add([0, 0], [0, 0], frame, [(step + 1) % length == 0] * 2, [False] * 2)
    assert len(replay) == 1000
    assert (resident() - before) / 1e8 == pytest.approx(frames, abs=0.35)


def test_a_million_texts_need_no_tuning_and_one_may_be_long():
    replay, long = ReplayBuffer(spaces.Text(9), NUMBER, 1_000_000), "é" * 3_000_000
    replay.start([long])
    replay.add(0, 0, "", True, False)
    assert replay.sample(1).observations == (long,)


@pytest.mark.parametrize("width", [3, 100_000])
def test_learners_never_see_half_a_transition(width):
    """All of a transition's numbers are its step, or that plus 1."""
    space = spaces.Dict(array=spaces.Box(0, 2**30, (width,), np.int32), text=spaces.Text(9))
    replay, is_done = ReplayBuffer(space, NUMBER, 6, 2, seed=0), threading.Event()

    def observe(step):
        return {"array": np.full((1, width), step, np.int32), "text": [str(step)]}

    def act(env_id):
        for step in range(times(5000)):
            if step % 4 == 0:
                replay.start(observe(step), [env_id])
            replay.add(step, step, observe(step + 1), step % 4 == 3, False, [env_id])

    def learn(beta):
        draws = 0
        while not is_done.is_set() or not draws:
            if len(replay):
                batch, draws = replay.sample(4, beta=beta), draws + 1
                replay.set_priorities(batch.ids, batch.rewards + 1)
                for observations, steps in [(batch.observations, batch.actions), (batch[3], batch.actions + 1)]:
                    assert (observations["array"] == steps[:, None]).all()
                    assert observations["text"] == tuple(map(str, steps))
                assert (batch.rewards == batch.actions).all()
                assert (batch.terminations == (batch.actions % 4 == 3)).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        learners = [pool.submit(learn, beta) for beta in (None, 0.5)]
        try:
            list(pool.map(act, range(2)))
        finally:
            is_done.set()
            sys.setswitchinterval(interval)
        for learner in learners:
            learner.result()
