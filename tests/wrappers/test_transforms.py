"""What the functions that transform may, and may not, make of a batch."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from spacecodec import EncodeError, wrappers
from tests.envs import Objectives, Sampler, counters
from tests.helpers import assert_same
from tests.wrappers.plays import in_process, play, wanderers

IMAGE = spaces.Box(0, 255, (4, 4), np.uint8)
SPACE = spaces.Dict(image=IMAGE, parts=spaces.Tuple([spaces.Discrete(2), spaces.Text(3)]))


def subtract_in_place(rewards):
    rewards -= 1
    return rewards


@pytest.mark.parametrize("cls", [in_process, SyncVectorEnv])
@pytest.mark.parametrize(
    ("wrap", "paid"),
    [
        (partial(wrappers.TransformReward, func=lambda rewards: rewards - 1), -1),
        (partial(wrappers.TransformReward, func=subtract_in_place), -1),
        (partial(wrappers.ClipReward, min_reward=3), 3),
    ],
)
def test_the_reward_of_an_autoreset_stays_0(cls, wrap, paid):
    envs = wrap(cls(counters(2, [1, 9])))
    envs.reset()
    assert [envs.step([0, 0])[1].tolist() for _ in range(3)] == [[paid, paid], [0, paid], [paid, paid]]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_so_does_that_of_a_sent_reset_and_of_vectors(mode):
    envs = wrappers.TransformReward(in_process([Objectives] * 2, autoreset_mode=mode), lambda rewards: rewards + 1)
    envs.reset()
    envs.send_reset([0])
    envs.send([4], [1])
    assert envs.recv().rewards.tolist() == [[0, 0], [3, 1]]


def test_an_element_whose_bounds_are_equal_is_sent_as_that_bound():
    box = spaces.Box(np.float32([2, -1, 0]), np.float32([2, 3, 0]))
    envs = wrappers.RescaleAction(in_process([partial(Sampler, IMAGE, box)] * 2), -1, 1)
    envs.reset()
    with np.errstate(all="raise"):
        envs.step(np.float32([[-1, 0, 0.5], [1, 1, -1]]))
    assert_same(envs.get_attr("actions"), ([np.float32([2, 1, 0])], [np.float32([2, 3, 0])]))


@pytest.mark.parametrize(
    ("func", "message"),
    [
        (lambda b: {**b, "image": b["image"][:, ::2, ::2]}, r"\['image'\]: .*shape \(2, 4, 4\), got shape \(2, 2, 2\)"),
        (lambda b: {**b, "image": b["image"][:1]}, r"\['image'\]: .*got shape \(1, 4, 4\)"),
        (lambda b: {**b, "image": b["image"][..., None]}, r"\['image'\]: .*got shape \(2, 4, 4, 1\)"),
        (lambda b: {**b, "more": b["image"]}, r"expected a dict with the keys \['image', 'parts'\]"),
        (lambda b: b["image"], "expected a dict"),
        (lambda b: {**b, "parts": b["parts"][:1]}, r"\['parts'\]: expected a tuple of 2"),
    ],
)
def test_observations_that_the_declared_space_denies_are_refused(func, message):
    envs = wrappers.TransformObservation(in_process([partial(Sampler, SPACE)] * 2), func)
    for _ in range(2):
        with pytest.raises(EncodeError, match=f"{message}.*TransformObservation the `single_observation_space`"):
            envs.reset()


@pytest.mark.filterwarnings("ignore:`observation_space` is")
@pytest.mark.parametrize("name", ["single_observation_space", "observation_space"])
def test_either_space_declares_them_and_their_dtype_is_free(name):
    declared = spaces.Box(0, 1, (2, 2) if name.startswith("single") else (3, 2, 2))
    bare = in_process([partial(Sampler, IMAGE)] * 3)
    envs = wrappers.TransformObservation(bare, lambda batch: batch[:, ::2, ::2] / 255, **{name: declared})
    assert envs.reset()[0].shape == (3, 2, 2)


def test_actions_that_the_space_beneath_denies_are_refused():
    envs = wrappers.TransformAction(in_process([partial(Sampler, IMAGE, IMAGE)] * 2), lambda batch: batch[:, 0])
    envs.reset()
    with pytest.raises(EncodeError, match=r"shape \(2, 4, 4\), got shape \(2, 4\).*TransformAction must pass on"):
        envs.step(envs.action_space.sample())
    assert envs.get_attr("actions") == ([], [])


def test_rewards_without_a_row_for_each_environment_are_refused():
    envs = wrappers.TransformReward(in_process(counters(2)), np.sum)
    envs.reset()
    with pytest.raises(EncodeError, match="expected 2 rewards.*TransformReward must return one for each row"):
        envs.step([0, 0])


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_frames_of_chosen_leaves_are_joined_along_an_axis(mode, axis):
    def joined(stacks):
        image = stacks["image"] if axis is None else np.concatenate(list(stacks["image"]), axis)
        return {"image": image, "state": stacks["state"][-1]}

    space = spaces.Dict(image=spaces.Box(0, 255, (4, 5, 3), np.uint8), state=spaces.Discrete(9))
    envs = wrappers.FrameStackObservation(in_process(wanderers(space), autoreset_mode=mode), 3, ["image"], axis)
    whole = wrappers.FrameStackObservation(in_process(wanderers(space), autoreset_mode=mode), 3)
    for ours, plain in zip(play(envs, 0, lock_step=True), play(whole, 0, lock_step=True), strict=True):
        assert ours.observations in envs.observation_space
        for row in range(4):
            expected = joined({key: batch[row] for key, batch in plain.observations.items()})
            assert_same({key: batch[row] for key, batch in ours.observations.items()}, expected)
            if plain.infos.get("_final_obs", [False] * 4)[row]:
                assert_same(ours.infos["final_obs"][row], joined(plain.infos["final_obs"][row]))


def test_an_axis_that_a_leaf_lacks_is_refused():
    space = spaces.Dict(image=spaces.Box(0, 1, (2, 2)), state=spaces.Discrete(9))
    with pytest.raises(ValueError, match=r"\['state'\]: Discrete\(9\) has no axis -1. Name the leaves"):
        wrappers.FrameStackObservation(in_process(wanderers(space)), 2, axis=-1)
