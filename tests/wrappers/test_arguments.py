"""What the wrappers take beyond Gymnasium's, and what they refuse."""

import time
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import InvalidBound
from gymnasium.vector import VectorRewardWrapper
from gymnasium.wrappers import vector as originals
from gymnasium.wrappers.utils import RunningMeanStd

from spacecodec import EncodeError, LayoutError, leaves, wrappers
from tests.envs import Objectives, PointSpace, Sampler, counters
from tests.helpers import assert_same
from tests.wrappers.plays import in_process, wanderers

BOX = spaces.Box(-2, 3, (2,))
NEST = spaces.Dict(
    arm=spaces.Tuple([spaces.Discrete(3), BOX]), image=spaces.Box(0, 255, (2, 2), np.uint8), name=spaces.Text(3), z=BOX
)


@pytest.mark.parametrize(
    ("keys", "paths"),
    [
        (None, [("arm", 1), ("z",)]),
        ("image", [("image",)]),
        ({"arm", "image"}, [("arm", 1), ("image",)]),
        ([("arm", 0), "z", "z"], [("arm", 0), ("z",)]),
    ],
)
def test_keys_choose_the_leaves_to_normalise(keys, paths):
    bare, envs = in_process(wanderers(NEST)), wrappers.NormalizeObservation(in_process(wanderers(NEST)), keys=keys)
    batches = bare.reset(seed=0)[0], envs.reset(seed=0)[0]
    assert batches[1] in envs.observation_space
    for leaf in leaves(NEST):
        raw, given = (batch[leaf.path[0]][leaf.path[1]] if leaf.path[1:] else batch[leaf.path[0]] for batch in batches)
        if leaf.path in paths:
            np.testing.assert_allclose(given, (raw - raw.mean(0)) / raw.std(0), 0.01, 0.01)
        else:
            assert_same(given, raw)
    assert list(envs.obs_rms) == [path[0] for path in paths]


def test_statistics_can_be_shared_assigned_and_kept():
    train, evaluation = (wrappers.NormalizeObservation(in_process(wanderers(BOX))) for _ in range(2))
    evaluation.obs_rms, evaluation.update_running_mean = train.obs_rms, False
    mean = train.obs_rms.mean = np.array([1, 2], np.float32)
    train.obs_rms.var, train.obs_rms.count = [4, 4], 10**9
    train.reset(seed=0)
    assert mean.tolist() == [1, 2]
    np.testing.assert_allclose(evaluation.observations([[3, 0]]), [[1, -1]], 1e-6)
    assert evaluation.obs_rms.count == 10**9 + 4
    train.obs_rms = RunningMeanStd(shape=(3,))
    with pytest.raises(ValueError, match=r"`mean` has the shape \(3,\)"):
        train.reset()


def test_a_statistic_of_another_class_updates_itself():
    class Frozen(RunningMeanStd):
        def update(self, rows):
            self.seen = rows.shape

    envs = wrappers.NormalizeObservation(in_process(wanderers(BOX)))
    envs.obs_rms = Frozen(shape=(2,))
    envs.reset()
    assert (envs.obs_rms.seen, envs.obs_rms.mean.tolist()) == ((4, 2), [0, 0])


def test_the_variance_of_large_values_is_not_lost():
    envs = wrappers.NormalizeObservation(in_process(wanderers(spaces.Box(1e9, 1e9 + 1, (1,), np.float64))))
    envs.obs_rms.count = 0
    envs.reset(seed=0)
    for _ in range(200):
        envs.step([0] * 4)
    assert envs.obs_rms.var[0] == pytest.approx(1 / 12, 0.1)


def test_assigned_sums_are_copied_and_a_wrong_shape_is_an_error():
    envs, sums = wrappers.NormalizeReward(in_process(counters(2)), gamma=0.5), np.array([2, 4], np.float32)
    envs.reset()
    envs.accumulated_reward = sums
    envs.step([2, 2])
    assert (envs.accumulated_reward.tolist(), sums.tolist()) == ([2, 3], [2, 4])
    envs.accumulated_reward = [1]
    with pytest.raises(ValueError, match="a row for each environment"):
        envs.step([2, 2])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_rewards_that_are_vectors_are_clipped_and_summed(mode):
    envs = in_process([partial(Objectives, label, 2) for label in (0, 3)], autoreset_mode=mode)
    envs = wrappers.RecordEpisodeStatistics(wrappers.ClipReward(envs, None, [1, 2]))
    envs.send_reset()
    envs.recv()
    envs.step([1, 4])
    assert envs.step([1, 4])[4]["episode"]["r"].tolist() == [[1, 0], [2, 4]]
    with pytest.raises(ValueError, match="one number for each reward.*TransformReward"):
        wrappers.NormalizeReward(envs).step([0, 0])


@pytest.mark.parametrize(
    ("dtype", "most", "expected"),
    [(np.int32, 2.0, np.int32([1, 2])), (np.int32, 1.5, np.array([1, 1.5])), (np.float32, 1.5, np.float32([1, 1.5]))],
)
def test_clipped_rewards_keep_their_dtype_where_it_holds_the_bounds(dtype, most, expected):
    envs = wrappers.ClipReward(wrappers.TransformReward(in_process(counters(2)), dtype), max_reward=most)
    envs.reset()
    assert_same(envs.step([2, 8])[1], expected)


def test_no_wrapper_changes_what_it_was_given():
    class Keeps(VectorRewardWrapper):
        def step(self, actions):
            observations, rewards, terminations, truncations, infos = self.env.step(actions)
            for array in (observations, rewards, terminations, truncations, infos.get("final_obs", np.empty(0))):
                array.flags.writeable = False
            self.infos, self.keys = infos, list(infos)
            return observations, rewards, terminations, truncations, infos

    inner = Keeps(in_process(wanderers(BOX, BOX), autoreset_mode="SameStep"))
    actions = np.full((4, 2), 9, np.float32)
    actions.flags.writeable = False
    for wrap in [
        *[wrappers.RecordEpisodeStatistics, wrappers.NormalizeObservation, wrappers.NormalizeReward],
        *[wrappers.ClipAction, wrappers.FlattenObservation, partial(wrappers.FrameStackObservation, stack_size=2)],
        *[partial(wrappers.ClipReward, max_reward=0), partial(wrappers.RescaleAction, min_action=-2, max_action=3)],
    ]:
        envs = wrap(inner)
        envs.reset(seed=0)
        for _ in range(10):
            envs.step(actions)
            assert list(inner.infos) == inner.keys
            assert all(final is None or final in BOX for final in inner.infos.get("final_obs", ()))


def test_an_episodes_time_runs_from_its_reset_to_its_end():
    envs = wrappers.RecordEpisodeStatistics(in_process(counters(1, [1], traps={"step": partial(time.sleep, 0.01)})))
    envs.reset()
    for least in (0.01, 0):
        start = envs.episode_start_times[0]
        assert (
            least <= envs.step([0])[4]["episode"]["t"][0] == envs.time_queue[-1] <= time.perf_counter() - start + 1e-6
        )
        before = time.perf_counter()
        envs.step([0])
        assert envs.episode_start_times[0] >= before


def received(wrap, space, actions):
    envs = wrap(in_process([partial(Sampler, BOX, space)] * 2))
    envs.reset()
    envs.step(actions)
    return envs.get_attr("actions")[1][0]


@pytest.mark.parametrize(
    ("space", "actions", "expected"),
    [
        (BOX, [[0, 0], [-9, 1]], np.float32([-2, 1])),
        (BOX, np.array([[0, -9], [0, 9]], ">f4").T, np.float32([-2, 3])),
        (spaces.Box(-1, 1, (1,)), np.array([0, 9.0]), np.float32([1])),
        (spaces.Box(1, 5, (2,), np.uint8), np.array([[0, 0], [-300, 300]]), np.uint8([1, 5])),
        (spaces.Box(-5, 5, (2,), np.int64), np.array([[0, 0], [-9.5, 2]]), np.int64([-5, 2])),
    ],
)
def test_actions_are_clipped_in_whatever_form_they_come(space, actions, expected):
    assert_same(received(wrappers.ClipAction, space, actions), expected)


@pytest.mark.parametrize(
    ("actions", "message"),
    [(np.zeros(2), "shape.*its `action_space`"), ([["a", "b"]] * 2, "real numbers"), (1, "batch")],
)
def test_actions_that_are_no_batch_of_the_box_are_refused(actions, message):
    with pytest.raises(EncodeError, match=message):
        received(wrappers.ClipAction, BOX, actions)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_the_bounds_of_rescaled_actions_may_nest():
    wrap = partial(wrappers.RescaleAction, min_action=0, max_action={"arm": (None, [1, 2.5]), "z": 10})
    ones = np.ones((2, 2), np.float32)
    actions = {"arm": ([1, 2], ones), "image": np.full((2, 2, 2), 7, np.uint8), "name": ("a", "b"), "z": ones}
    action = received(wrap, NEST, actions)
    assert (action["arm"][0], action["arm"][1].tolist(), action["z"].tolist()) == (2, [3, 0], [-1.5, -1.5])
    assert (action["image"].max(), action["name"]) == (7, "b")


def test_frames_of_a_custom_space_are_stacked_and_a_padding_may_be_a_list():
    envs = wrappers.FrameStackObservation(in_process(wanderers(PointSpace())), 2)
    first, second = envs.reset(seed=0)[0], envs.step([0] * 4)[0]
    assert first[0] == first[1] == second[0] != second[1]
    envs = wrappers.FrameStackObservation(in_process(wanderers(BOX)), 2, padding_type=[0.5, 1])
    assert envs.reset()[0][:, 0].tolist() == [[0.5, 1]] * 4


@pytest.mark.parametrize(
    ("name", "space", "arguments", "error", "message"),
    [
        ("NormalizeObservation", BOX, {"epsilon": 0}, InvalidBound, "`epsilon`"),
        ("NormalizeObservation", BOX, {"clip": -1}, InvalidBound, "`clip`"),
        ("NormalizeObservation", BOX, {"clip": (-1, 1)}, TypeError, "`clip` must be a number"),
        ("NormalizeObservation", spaces.Text(2), {}, TypeError, "requires a Box"),
        ("NormalizeObservation", NEST, {"keys": ["hand"]}, LayoutError, "unknown key 'hand'"),
        ("NormalizeObservation", NEST, {"keys": ["name"]}, LayoutError, r"\['name'\].*not an array"),
        ("NormalizeObservation", NEST, {"keys": []}, LayoutError, "empty"),
        ("NormalizeReward", BOX, {"gamma": 1.1}, InvalidBound, "`gamma`"),
        ("ClipReward", BOX, {}, InvalidBound, "cannot be None"),
        ("ClipReward", BOX, {"min_reward": 1, "max_reward": 0}, InvalidBound, "smaller"),
        ("ClipReward", BOX, {"min_reward": "1"}, TypeError, "`min_reward`"),
        ("ClipAction", spaces.Discrete(2), {}, TypeError, "requires a Box action space"),
        ("RescaleAction", BOX, {"min_action": 1, "max_action": 1}, InvalidBound, "less than"),
        ("RescaleAction", BOX, {"min_action": 2, "max_action": 1}, ValueError, "cannot map"),
        ("RescaleAction", BOX, {"min_action": [0] * 3, "max_action": 1}, ValueError, r"shape \(2,\)"),
        ("RescaleAction", NEST, {"min_action": {"z": 0}, "max_action": 1}, ValueError, r"\['arm'\]\[1\].*no bound"),
        ("FrameStackObservation", BOX, {"stack_size": 0}, ValueError, "greater than zero"),
        ("FrameStackObservation", BOX, {"stack_size": 2.0}, TypeError, "integer"),
        ("FrameStackObservation", BOX, {"stack_size": 2, "padding_type": "same"}, ValueError, "'reset', 'zero'"),
        ("FrameStackObservation", BOX, {"stack_size": 2, "padding_type": [9, 9]}, ValueError, "an observation in"),
        ("TransformReward", BOX, {"func": 2}, TypeError, "`func`"),
    ],
)
def test_a_wrong_argument_is_refused(name, space, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(wrappers, name)(in_process(wanderers(space, space)), **arguments)


@pytest.mark.parametrize("wrap", [wrappers.NormalizeObservation, wrappers.ClipAction])
def test_a_nested_space_with_nothing_to_change_gives_a_warning(wrap):
    space = spaces.Dict(a=spaces.Discrete(2))
    with pytest.warns(UserWarning, match="changes nothing"):
        envs = wrap(in_process(wanderers(space, space)))
    assert envs.reset()[0] in envs.observation_space == envs.env.observation_space


def test_a_batched_space_without_its_single_one_gives_a_warning():
    with pytest.warns(UserWarning, match="go by the single space"):
        envs = wrappers.TransformObservation(in_process(wanderers(BOX)), abs, spaces.Box(0, 3, (4, 2)))
    assert (envs.observation_space.low.max(), envs.single_observation_space) == (0, BOX)


def test_bounds_for_each_environment_are_refused():
    envs = wrappers.ClipReward(in_process(counters(2)), [0, 1])
    envs.reset()
    with pytest.raises(ValueError, match=r"bounds of shape \(2,\) cannot clip values of shape \(\)"):
        envs.step([1, 1])


@pytest.mark.parametrize(
    ("inner", "error", "message"),
    [(wrappers.RecordEpisodeStatistics, ValueError, "already have"), (originals.DictInfoToList, TypeError, "outside")],
)
def test_episodes_that_cannot_be_reported_are_an_error(inner, error, message):
    envs = wrappers.RecordEpisodeStatistics(inner(in_process(counters(1, [1]))))
    envs.reset()
    with pytest.raises(error, match=message):
        envs.step([0])
