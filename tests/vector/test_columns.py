"""What crosses in the columns of a batch gives the same results as what takes the side door."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from spacecodec import register
from spacecodec.vector import AsyncVectorEnv
from tests.envs import Point, Sampler, Scripted, counters
from tests.helpers import assert_same
from tests.vector.test_state_machine import batch_infos

N = 4
KINDS = [
    lambda x: {"a": x / 2, "b": np.full(3, x, np.int16), "inner": {"c": x, "text": "same"}, "flag": np.bool_(x % 2)},
    lambda x: {"inner": {"d": True, "c": -x}, "a": x / 4, "list": [x, (x, None)]},
    lambda x: {"text": str(x), "a": 1.0},
    lambda x: {},
]


class Reporter(Scripted):
    """Its action says which kind of info to give, and with which number."""

    def step(self, action):
        return self.first, 0, False, False, KINDS[action[0]](int(action[1]))


def drifting_actions(random, turn, count):
    """Each kind of info is the usual one for a while, with others now and then."""
    kinds = np.where(random.random(count) < 0.1, random.integers(len(KINDS), size=count), turn // 30 % len(KINDS))
    return np.stack([kinds, random.integers(99, size=count)], axis=1)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_infos_change_between_steady_and_not_with_no_difference(make_both, batch_size):
    envs, random, sent, ids = make_both([Reporter] * N), np.random.default_rng(0), np.zeros((N, 2), int), np.arange(N)
    envs.reset()
    for turn in range(300):
        sent[ids] = drifting_actions(random, turn, len(ids))
        if batch_size is None:
            infos = envs.step(sent)[4]
        else:
            envs.send(sent[ids], ids)
            *_, infos, ids = envs.recv(batch_size)
        assert_same(infos, batch_infos([KINDS[kind](number) for kind, number in sent[ids].tolist()]))
    envs.recv()


def test_one_batch_may_have_infos_of_two_steady_formats(make_both):
    envs = make_both([Reporter] * N)
    envs.reset()
    for _ in range(9):
        envs.step(np.array([[0, 1]] * N))
    envs.send(np.array([[0, 7]]), [0])
    for _ in range(40):  # the second kind becomes the steady one meanwhile
        envs.send(np.array([[1, 2]]), [1])
        envs.recv(env_ids=[1])
    envs.send(np.array([[1, 8]]), [1])
    assert_same(envs.recv(env_ids=[0, 1]).infos, batch_infos([KINDS[0](7), KINDS[1](8)]))


def test_a_steady_info_is_promoted_beside_one_that_differs(make_both):
    envs = make_both([partial(Scripted, info={"x": 1})] * 3)
    envs.reset()
    for _ in range(9):
        envs.step([0] * 3)
    envs.set_attr("results", {**envs.get_attr("results")[0], "info": {"x": 0.5}}, env_ids=[1])
    assert_same(envs.step([0] * 3)[4], {"x": np.array([1, 0.5, 1]), "_x": np.ones(3, bool)})


def test_a_steady_info_crosses_as_its_numbers_alone():
    """Its long key, with the observation's text, would overflow the mailbox and take the pipe."""
    info, text = {"k" * 40_000: 1.5}, "t" * (2**21 + 20_000)
    with AsyncVectorEnv([partial(Scripted, spaces.Text(9), obs=text, info=info)]) as envs:
        envs.reset()
        traffic = []
        for _ in range(9):
            assert envs.step([0])[4]["k" * 40_000].tolist() == [1.5]
            traffic.append(envs._engine.backend.last_traffic(0))
    assert traffic[0] < traffic[1]
    assert traffic[-3] == traffic[-1]


def test_more_formats_than_there_is_room_for_still_arrive(make_both):
    envs = make_both([partial(Sampler, spaces.Discrete(2), spaces.Box(0, 1, (2,)))] * 2, autoreset_mode="Disabled")
    envs.reset()
    sent = [np.full((2, width), width, dtype) for width in range(40) for dtype in ("u1", "f8")] * 2
    for turn, actions in enumerate(sent):
        envs.send(actions[:1], [turn % 2])  # while the other may not yet have read its own
        if turn % 2:
            envs.recv()
    assert_same(envs.get_attr("actions"), ([each[0] for each in sent[::2]], [each[0] for each in sent[1::2]]))


class Handle(Point):
    def __reduce__(self):
        raise TypeError("a handle cannot be pickled")


class HandleSpace(spaces.Space):
    def sample(self, mask=None, probability=None):
        return Handle(0, 0)


def test_a_final_observation_of_a_registered_space_needs_no_pickle(make):
    register(
        HandleSpace,
        as_space=lambda _: spaces.Box(0, 9, (2,)),
        encode=lambda handle: (handle.x, handle.y),
        decode=lambda pair: Handle(*pair.tolist()),
    )
    space = spaces.Dict(handle=HandleSpace(), n=spaces.Discrete(9), x=spaces.Box(0, 1, (1,)))

    def last():
        return {"handle": Handle(1, 2), "n": 3, "x": np.array([0.5])}

    envs = make([partial(Scripted, space, obs=last, terminated=True)] * 2, autoreset_mode="SameStep")
    envs.reset()
    assert_same(envs.step([0, 0])[4]["final_obs"][1], {**last(), "x": np.array([0.5], np.float32)})


@pytest.mark.parametrize("last", [None, np.ones(3)])
def test_a_final_observation_that_does_not_fit_arrives_as_it_was_given(make_both, last):
    envs = make_both([partial(Scripted, obs=last, terminated=True)], autoreset_mode="SameStep")
    envs.reset()
    assert_same(envs.step([0])[4]["final_obs"][0], last)


def test_a_large_final_observation_takes_no_pipe():
    with AsyncVectorEnv(counters(1, [1], width=100_000), autoreset_mode="SameStep") as envs:
        envs.reset()
        before = envs._engine.backend.last_traffic(0)
        assert (envs.step(np.array([7]))[4]["final_obs"][0][4:] == 1).all()
        assert envs._engine.backend.last_traffic(0) == before
