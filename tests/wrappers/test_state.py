"""`state_dict` and `load_state_dict`."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import vector as originals
from gymnasium.wrappers.utils import RunningMeanStd
from hypothesis import given, settings

from spacecodec import wrappers
from tests import strategies
from tests.helpers import assert_same, times
from tests.wrappers.plays import in_process, play, ppo_stack, wanderers

BOX = spaces.Box(-2, 3, (2,))
STORED = Path(__file__).parent / "states"


def robot(**changes):
    arm = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-1, 1, (2, 2), np.float64)])
    members = {"arm": arm, 7: spaces.MultiDiscrete([2, 3]), "épée": spaces.Box(0, 9, ()), "on": spaces.MultiBinary(2)}
    return spaces.Dict(list({**members, "name": spaces.Text(2), **changes}.items()))


def flat_stack(envs):
    return wrappers.FlattenObservation(wrappers.FrameStackObservation(ppo_stack(envs), 2), keys=["on", "arm"])


def stack(wrap=flat_stack, space=None, action_space=BOX, num_envs=4):
    return wrap(in_process(wanderers(robot() if space is None else space, action_space)[:num_envs]))


def trained(*arguments, **options):
    envs = stack(*arguments, **options)
    list(play(envs, 0, lock_step=True, calls=10))
    return envs


def through_json(state, path):
    return json.loads(json.dumps(state))


def through_npz(state, path):
    np.savez(path / "state.npz", **state)
    return np.load(path / "state.npz")


@pytest.mark.parametrize("store", [through_json, through_npz])
@pytest.mark.parametrize("num_envs", [1, 4])
def test_a_loaded_stack_gives_the_results_of_the_saved_one(store, num_envs, tmp_path):
    saved, loaded = trained(), stack(num_envs=num_envs)
    loaded.load_state_dict(store(saved.state_dict(), tmp_path))
    assert_same(loaded.state_dict(), saved.state_dict())
    results = []
    for envs in (saved, loaded):
        envs.env.env.env.update_running_mean = envs.env.env.env.env.update_running_mean = False
        envs.reset(seed=5)
        results.append([part[0] for part in envs.step(np.ones((envs.num_envs, 2)))[:2]])
    assert_same(*results)


@pytest.mark.filterwarnings("ignore:.*changes nothing")
@settings(max_examples=times(40))
@given(space=strategies.fixed_spaces)
def test_the_state_of_any_space_is_plain_and_loads(space, tmp_path_factory):
    def is_plain(value):
        return all(map(is_plain, value)) if type(value) is list else type(value) in (int, float, str)

    state = trained(ppo_stack, space).state_dict()
    assert all(type(key) is str and is_plain(value) for key, value in state.items())
    for store in (through_json, through_npz):
        envs = stack(ppo_stack, space)
        envs.load_state_dict(store(state, tmp_path_factory.mktemp("state")))
        assert envs.state_dict() == state


@pytest.mark.parametrize(
    "read", [lambda: json.loads((STORED / "1.json").read_bytes()), lambda: np.load(STORED / "1.npz")]
)
def test_a_file_of_version_1_loads(read):
    envs = stack(num_envs=2)
    envs.load_state_dict(read())
    rewards = envs.env.env.env
    observations = rewards.env
    assert_same(observations.obs_rms["arm"][1].mean, np.array([[1.0, 2], [3, 4]]))
    assert_same(observations.obs_rms["arm"][1].var, np.array([[0.5, 0.25], [4, 9]]))
    assert vars(observations.obs_rms["épée"]) == {"mean": -1.5, "var": 16, "count": 1000.0001}
    assert vars(rewards.return_rms) == {"mean": 0.125, "var": 25, "count": 996.0001}


def test_the_statistics_of_gymnasiums_wrappers_and_of_a_users_are_saved_too():
    class Own(wrappers.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.speeds = {"arms": [RunningMeanStd()]}

    def wrap(envs):
        return Own(originals.NormalizeReward(envs))

    saved, loaded = trained(wrap, BOX), stack(wrap, BOX)
    saved.speeds["arms"][0].update(np.ones((4, 2)))
    loaded.load_state_dict(saved.state_dict())
    assert loaded.env.return_rms.var == saved.env.return_rms.var != 1
    assert_same(vars(loaded.speeds["arms"][0]), vars(saved.speeds["arms"][0]))


def test_an_override_of_state_dict_is_never_skipped():
    class Curriculum(wrappers.Wrapper):
        def state_dict(self):
            return {**super().state_dict(), "level": 3}

    assert stack(Curriculum).state_dict()["level"] == 3
    with pytest.raises(TypeError, match="Curriculum has a `state_dict` of its own"):
        wrappers.Wrapper(stack(Curriculum)).state_dict()


@pytest.mark.parametrize("module", [wrappers, originals])
def test_the_order_of_a_dicts_keys_matters_only_to_flat_columns(module):
    one, other = (spaces.Dict([(key, spaces.Box(0, 1, (2,))) for key in keys]) for keys in ("ab", "ba"))
    saved, loaded = trained(wrappers.NormalizeObservation, one), stack(wrappers.NormalizeObservation, other)
    loaded.load_state_dict(saved.state_dict())
    assert_same(loaded.obs_rms["a"].mean, saved.obs_rms["a"].mean)
    flat = [wrappers.Wrapper(stack(module.FlattenObservation, space)) for space in (one, other)]
    with pytest.raises(ValueError, match=r"state has: 1.columns: \['a'\], \['b'\]"):
        flat[1].load_state_dict(flat[0].state_dict())


def keeping(key):
    space = spaces.Dict({key: robot()[key]})
    return lambda envs: wrappers.TransformObservation(envs, lambda batch: {key: batch[key]}, None, space)


def normalized(keys):
    return lambda envs: wrappers.NormalizeObservation(envs, keys=keys)


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        ({}, {"wrap": ppo_stack}, "wrappers differ.*FlattenObservation"),
        ({}, {"space": robot(on=spaces.MultiBinary(3))}, r"0.observation\['on'\]: MultiBinary int8 \[3\]"),
        ({}, {"space": robot(more=BOX)}, r"Only this stack has: 0.observation\['more'\]"),
        ({}, {"action_space": spaces.Box(0, 1, (3,))}, r"0.action: Box float32 \[2\].*0.action: Box float32 \[3\]"),
        ({"wrap": keeping("on")}, {"wrap": keeping("name")}, r"state has: 1.observation\['on'\]"),
        ({"wrap": normalized("arm")}, {"wrap": normalized(None)}, r"statistics differ.*obs_rms\['épée'\]"),
    ],
)
def test_another_stack_or_space_is_refused_and_left_as_it_was(saved, other, message):
    envs = trained(**other)
    before = envs.state_dict()
    with pytest.raises(ValueError, match=message):
        envs.load_state_dict(stack(**saved).state_dict())
    assert envs.state_dict() == before


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", 2, "version 2, but"),
        ("version", ..., "lacks.*version"),
        ("spaces", 5, "spaces differ"),
        ("4.return_rms.count", ..., "Only this stack has: 4.return_rms.count"),
        ("step", 100, "Only the state has: step"),
        ("4.return_rms.count", "many", "must be numbers"),
        ("4.return_rms.count", None, "must be numbers"),
        ("4.return_rms.var", [1, 2], r"numbers of shape \(\)"),
        ("4.return_rms.var", [1, [2]], r"numbers of shape \(\)"),
        ("4.return_rms.var", -1, "0 or more"),
        ("4.return_rms.count", -1, "0 or more"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(key, value, message):
    envs, state = stack(), {**trained().state_dict(), key: value}
    before = envs.state_dict()
    with pytest.raises(ValueError, match=message):
        envs.load_state_dict({key: value for key, value in state.items() if value is not ...})
    assert envs.state_dict() == before


class Logs(wrappers.Wrapper):
    def on_step(self, steps):
        pass


class Halves(wrappers.Wrapper):
    def observations(self, observations):
        return observations / 2


def chained(*wraps):
    return lambda envs: functools.reduce(lambda inner, wrap: wrap(inner), wraps, envs)


NORMALIZE, RECORD, SCALE = wrappers.NormalizeObservation, wrappers.RecordEpisodeStatistics, wrappers.NormalizeReward
TRAINING = chained(RECORD, wrappers.ClipAction, Logs, NORMALIZE, SCALE, Halves)


@pytest.mark.parametrize(
    "wraps",
    [(NORMALIZE, Halves), (SCALE, NORMALIZE, Logs, Halves, RECORD), (wrappers.Wrapper, NORMALIZE, Halves, Logs, Logs)],
)
def test_a_state_loads_wherever_the_policy_would_see_the_same(wraps):
    saved, loaded = trained(TRAINING, BOX), stack(chained(*wraps), BOX)
    loaded.load_state_dict(through_json(saved.state_dict(), None))
    for name in ("obs_rms", "return_rms")[: 1 + (SCALE in wraps)]:
        assert_same(vars(loaded.get_wrapper_attr(name)), vars(saved.get_wrapper_attr(name)))


@pytest.mark.parametrize(
    ("wraps", "message"),
    [
        ((NORMALIZE,), "differ in what a policy sees"),
        ((Halves, NORMALIZE), "differ in what a policy sees"),
        ((NORMALIZE, Halves, SCALE), "Only this stack has: 3.return_rms"),
    ],
)
def test_a_state_that_lacks_what_the_stack_needs_is_refused(wraps, message):
    with pytest.raises(ValueError, match=message):
        stack(chained(*wraps), BOX).load_state_dict(stack(chained(Logs, NORMALIZE, Halves), BOX).state_dict())


def test_a_file_of_version_1_loads_without_its_reward_wrappers():
    frames = functools.partial(wrappers.FrameStackObservation, stack_size=2)
    envs = stack(chained(NORMALIZE, frames, functools.partial(wrappers.FlattenObservation, keys=["on", "arm"])))
    envs.load_state_dict(np.load(STORED / "1.npz"))
    assert envs.get_wrapper_attr("obs_rms")["épée"].mean == -1.5
