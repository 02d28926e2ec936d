"""`Wrapper`: a user's subclass, the calls that it passes on, and what stands in their way."""

import copy
import gc
import pickle
import sys
import tracemalloc
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as originals
from hypothesis import given, settings

from spacecodec import EncodeError, wrappers
from spacecodec.wrappers import Wrapper
from tests.envs import Scripted, Wanderer, counters, nested_space, ragged_space
from tests.helpers import SANITIZED, assert_same, times
from tests.strategies import seeds
from tests.wrappers.plays import assert_close, assert_same_plays, in_process, modes, play, ppo_stack, wanderers

BOX = spaces.Box(-2, 3, (2,))
WITH_HISTORY = spaces.Dict({"change": spaces.Box(-5, 5, (2,)), "steps": spaces.Discrete(100)})


class History(Wrapper):
    """Observes how far the last step moved and how many there were. That number is added to rewards."""

    def __init__(self, env):
        super().__init__(env)
        self.single_observation_space = WITH_HISTORY
        self.before, self.now = np.zeros((2, self.num_envs, 2), np.float32)
        self.steps = np.zeros(self.num_envs, int)

    def on_reset(self, observations, env_ids):
        self.before[env_ids] = self.now[env_ids] = observations
        self.steps[env_ids] = 0

    def on_step(self, steps):
        assert len(steps.rewards) == len(steps.observations) == len(steps.env_ids) > 0
        self.before[steps.env_ids], self.now[steps.env_ids] = self.now[steps.env_ids], steps.observations
        self.steps[steps.env_ids] += 1

    def observations(self, observations):
        return {"change": observations - self.before[self.env_ids], "steps": self.steps[self.env_ids]}

    def rewards(self, rewards):
        return rewards + self.steps[self.env_ids]


class SingleHistory(gymnasium.Wrapper):
    observation_space = WITH_HISTORY

    def reset(self, **arguments):
        (self.now, info), self.steps = self.env.reset(**arguments), np.int64(0)
        return {"change": 0 * self.now, "steps": self.steps}, info

    def step(self, action):
        before, (self.now, reward, *rest) = self.now, self.env.step(action)
        self.steps += 1
        return {"change": self.now - before, "steps": self.steps}, reward + self.steps, *rest


@settings(max_examples=times(60))
@given(modes, seeds)
def test_a_users_wrapper_with_state_equals_the_same_round_each_environment(mode, seed):
    ours = History(in_process(wanderers(BOX), autoreset_mode=mode))
    assert_same_plays(ours, in_process(wanderers(BOX, inside=SingleHistory), autoreset_mode=mode), seed)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_on_step_gets_the_rows_of_any_space_and_of_the_infos(mode):
    class Log(Wrapper):
        def on_step(self, steps):
            rows = enumerate(steps.env_ids)
            seen.extend((env_id, steps.observations["text"][row], steps.rewards[row]) for row, env_id in rows)
            assert steps.infos["_action"].tolist() == [True] * len(steps.env_ids)

    class SingleLog(gymnasium.Wrapper):
        def step(self, action):
            result = self.env.step(action)
            expected.append((result[0]["text"], result[1]))
            return result

    seen, expected = [], []
    envs = Log(in_process(wanderers(ragged_space(), inside=SingleLog), autoreset_mode=mode))
    list(play(envs, 0, lock_step=True))
    assert sorted(row[1:] for row in seen) == sorted(expected) != []


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_total_of_an_info_is_the_same_in_both_modes(mode):
    class Level(Wrapper):
        def infos(self, infos):
            return {**infos, "level": 3}

    class Total(Wrapper):
        def on_reset(self, observations, env_ids):
            totals[env_ids] = 0

        def on_step(self, steps):
            totals[steps.env_ids] += steps.infos["steps"] * steps.infos["level"]

        def infos(self, infos):
            return {**infos, "total": totals[self.env_ids]}

    envs, totals = Total(Level(in_process(counters(2, [2, 9]), autoreset_mode=mode))), np.zeros(2, int)
    envs.reset()
    assert [envs.step([0, 0])[4]["total"].tolist() for _ in range(3)][:2] == [[3, 3], [9, 9]]
    assert totals.tolist() == [0 if mode == "NextStep" else 3, 18]


def test_a_function_that_forgets_to_return_is_an_error():
    envs = wrappers.RecordEpisodeStatistics(wrappers.TransformReward(in_process(counters(2, [1, 1])), print))
    envs.reset()
    with pytest.raises(TypeError, match="TransformReward.rewards` gave None"):
        envs.step([0, 0])


def test_final_observations_in_a_list_with_a_mask_are_transformed():
    class Listed(VectorWrapper):
        def step(self, actions):
            *rest, infos = self.env.step(actions)
            return *rest, {**infos, "final_obs": list(infos["final_obs"])}

    envs = wrappers.FlattenObservation(Listed(in_process(counters(2, [1, 9]), autoreset_mode="SameStep")))
    envs.reset()
    assert_same(list(envs.step([0, 0])[4]["final_obs"]), [np.array([0, 1, 1, 0, 1]), None])


def test_the_autoreset_mode_is_found_beneath_a_wrapper_whatever_is_made_later():
    first, _ = SyncVectorEnv(counters(1), autoreset_mode="SameStep"), SyncVectorEnv(counters(1))
    assert Wrapper(VectorWrapper(first)).autoreset_mode is AutoresetMode.SAME_STEP


def test_actions_and_infos_know_their_environments():
    class Labels(Wrapper):
        def actions(self, actions):
            return actions + 10 * self.env_ids

        def infos(self, infos):
            return {**infos, "id": self.env_ids.copy()}

    envs = Labels(in_process(counters(3)))
    assert envs.reset()[1]["id"].tolist() == [0, 1, 2]
    envs.send(np.array([1, 2]), [2, 1])
    steps = envs.recv(env_ids=[1, 2])
    assert (steps.observations[:, 3].tolist(), steps.infos["id"].tolist()) == ([12, 21], [1, 2])


def test_every_other_call_is_passed_on(make):
    with ppo_stack(
        wrappers.TransformAction(make(counters(3)), np.int64, single_action_space=spaces.Box(0, 9, ()))
    ) as envs:
        envs.reset(seed=0)
        envs.send([1], [1])
        assert envs.pending_ids.tolist() == [1]
        envs.set_attr("note", ["a", "b"], env_ids=[2, 0])
        assert envs.get_attr("note", env_ids=[0]) == ("b",)
        assert envs.apply(lambda env, more: env.label + more, 10, env_ids=[2]) == (12,)
        assert envs.call_each("echo", [(1,)], [{"a": 2}], env_ids=[0]) == ((0, (1,), {"a": 2}),)
        assert envs.render(env_ids=[2])[0].max() == 2
        assert envs.recv(0).observations.shape == (0, 5)
        assert envs.recv(1, timeout=60).env_ids.tolist() == [1]
        assert (envs.ready_ids.tolist(), np.isnan(envs.step_seconds).tolist()) == ([], [True, False, True])
        assert envs.call("echo", name="x")[1] == (1, (), {"name": "x"})
        envs.call_async("note")
        assert envs.call_wait(60) == envs.get_attr("note") == ("b", None, "a")
        assert (len(envs.render()), envs.np_random_seed) == (3, (0, 1, 2))
    assert envs.closed


CALLS = {
    "step_async": lambda envs: envs.step_async([0, 0]),
    "step_wait": lambda envs: envs.step_wait(),
    "reset_async": lambda envs: envs.reset_async(),
    "send": lambda envs: envs.send([0], [1]),
    "send_reset": lambda envs: envs.send_reset(),
    "recv": lambda envs: envs.recv(),
    "pending_ids": lambda envs: envs.pending_ids,
    "call": lambda envs: envs.call("label"),
    "set_attr": lambda envs: envs.set_attr("label", 5),
    "apply": lambda envs: envs.apply(id),
    "render": lambda envs: envs.render(env_ids=[0]),
}


class Forwarding(VectorWrapper):
    def __getattr__(self, name):
        return getattr(self.env, name)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("between", [originals.RecordEpisodeStatistics, Forwarding])
def test_a_call_never_goes_round_a_wrapper_of_gymnasiums(name, between):
    envs = wrappers.NormalizeReward(wrappers.FlattenObservation(between(in_process(counters(2)))))
    envs.reset()
    with pytest.raises(AttributeError, match=f"`{name}`.*{between.__name__}|{between.__name__}.*`{name}`"):
        CALLS[name](envs)
    assert envs.unwrapped.pending_ids.size == 0
    assert envs.step([1, 1])[0][:, :3].tolist() == [[0, 1, 1], [1, 1, 1]]
    assert len(envs.render()) == 2


@pytest.mark.parametrize(
    ("whole", "refused", "allowed"),
    [("step", ["send", "recv", "step_async"], "reset_async"), ("reset", ["send_reset"], "send")],
)
def test_a_call_never_goes_round_an_override(whole, refused, allowed):
    old_style = type("OldStyle", (Wrapper,), {whole: lambda *args, **kwargs: getattr(Wrapper, whole)(*args, **kwargs)})
    envs = Wrapper(old_style(in_process(counters(2))))
    envs.reset()
    for name in refused:
        with pytest.raises(AttributeError, match=f"OldStyle overrides `{whole}`, which `{name}` would go round"):
            CALLS[name](envs)
    CALLS[allowed](envs)
    observations = envs.reset_wait()[0] if whole == "step" else envs.recv().observations
    assert observations[-1, :3].tolist() == ([1, 2, 0] if whole == "step" else [1, 1, 1])


def test_gymnasiums_classes_get_the_calls_that_they_have():
    with wrappers.FrameStackObservation(gymnasium.vector.AsyncVectorEnv(counters(2)), 2) as envs:
        envs.reset_async(seed=0)
        envs.reset_wait()
        envs.step_async([1, 1])
        assert envs.step_wait(60)[0][:, :, 2].tolist() == [[0, 1], [0, 1]]
        options = {"reset_mask": np.array([False, True])}
        assert envs.reset(options=options)[0][:, :, 2].tolist() == [[0, 1], [0, 0]]
        assert "reset_mask" in options
        envs.set_attr("note", 4)
        assert envs.get_attr("note") == envs.call("note") == (4, 4)
        with pytest.raises(AttributeError, match="AsyncVectorEnv has no `send`"):
            envs.send([0, 0])
    assert not hasattr(Wrapper(SyncVectorEnv(counters(1))), "pending_ids")


@pytest.mark.parametrize("mode", AutoresetMode)
def test_gymnasiums_wrappers_wrap_ours(mode):
    def stack(envs):
        return wrappers.FrameStackObservation(envs, 2)

    outer = originals.TransformReward(stack(in_process(wanderers(BOX), autoreset_mode=mode)), np.negative)
    inner = stack(originals.TransformReward(in_process(wanderers(BOX), autoreset_mode=mode), np.negative))
    assert_same_plays(outer, inner, 0, lock_step=True)


def test_final_observations_in_a_list_of_infos_are_transformed():
    envs = originals.DictInfoToList(in_process(counters(2, [1, 9]), autoreset_mode="SameStep"))
    envs, space = wrappers.FrameStackObservation(envs, 2), spaces.Box(0, 9, (2,), np.int64)
    envs = wrappers.TransformObservation(envs, lambda batch: batch[..., 2], single_observation_space=space)
    envs.reset()
    infos = envs.step([0, 0])[4]
    assert (infos[0]["final_obs"].tolist(), "final_obs" in infos[1]) == ([0, 1], False)


def test_final_observations_that_are_a_whole_batch_are_transformed():
    ale_py = pytest.importorskip("ale_py")
    options = {"autoreset_mode": "SameStep", "max_num_frames_per_episode": 60, "stack_num": 1}
    with wrappers.FrameStackObservation(ale_py.AtariVectorEnv("pong", 2, **options), 3) as envs:
        before, infos = envs.reset(seed=0)[0], {}
        while "final_obs" not in infos:
            last, (before, _, _, truncations, infos) = before, envs.step(np.zeros(2, int))
        with pytest.raises(AttributeError, match="`send` of AtariVectorEnv is not"):
            envs.send([0, 0])
    assert truncations.any()
    assert_same(infos["final_obs"][truncations, :2], last[truncations, 1:])
    assert_same(before[truncations, 0], before[truncations, 2])


def test_another_librarys_wrapper_may_change_dtypes_and_shapes_without_a_new_space():
    class Cropped(gymnasium.vector.VectorWrapper):
        def reset(self, **arguments):
            observations, infos = super().reset(**arguments)
            return observations[:, :3] / 4, infos

        def step(self, actions):
            observations, *outcome, infos = super().step(actions)
            infos["final_obs"][0] = infos["final_obs"][0][:3] / 4
            return observations[:, :3] / 4, *outcome, infos

    envs = Cropped(in_process(counters(2, [1, 9]), autoreset_mode="SameStep"))
    envs = wrappers.TransformObservation(envs, np.negative)
    envs.reset()
    assert_same(envs.step([0, 0])[4]["final_obs"][0], np.array([0, -0.25, -0.25]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda o: {"a": o} if len(o) == 1 else o, "must set `single_observation_space`"),
        (lambda o: o[[0, 0]], "1 rows"),
    ],
)
def test_final_observations_that_cannot_be_taken_apart_are_an_error(function, message):
    envs = wrappers.TransformObservation(in_process(counters(2, [1, 9]), autoreset_mode="SameStep"), function)
    envs.reset()
    with pytest.raises(EncodeError, match=message):
        envs.step([0, 0])


def test_a_missing_autoreset_mode_is_taken_for_next_step_with_a_warning():
    envs = VectorWrapper(SyncVectorEnv(counters(1)))
    envs.metadata = {"autoreset_mode": None}
    with pytest.warns(UserWarning, match="no `autoreset_mode`"):
        assert wrappers.NormalizeReward(envs).autoreset_mode is AutoresetMode.NEXT_STEP


def test_a_wrapper_that_is_dropped_or_refused_closes_nothing():
    envs = in_process(counters(1))
    Wrapper(envs)
    with pytest.raises(TypeError, match="Box action space"):
        wrappers.ClipAction(envs)
    gc.collect()
    assert not envs.closed


def everything(envs):
    envs = wrappers.FrameStackObservation(ppo_stack(envs), 2, padding_type="zero")
    return wrappers.FlattenObservation(envs)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda envs: pickle.loads(pickle.dumps(envs))])
def test_a_stack_is_copied_with_its_state_where_the_environments_can_be(clone):
    space = spaces.Dict({**nested_space().spaces, "text": spaces.Text(3)})
    envs = everything(SyncVectorEnv([partial(Wanderer, space, BOX)] * 2))
    actions = envs.action_space.sample()
    for step in range(20):
        envs.step(actions) if step else envs.reset(seed=0)
    twin = clone(envs)
    for _ in range(20):
        assert_close(twin.step(actions), envs.step(actions), tolerance=0)


@pytest.mark.skipif(SANITIZED, reason="the sanitizer keeps memory of its own")
def test_reference_counts_and_memory_stay_flat():
    def make_env():  # one that samples would show NumPy's own leak of references to float64
        env = Scripted(BOX, truncated=True)
        env.action_space = BOX
        return env

    envs = everything(History(in_process([make_env] * 2, autoreset_mode="SameStep")))
    actions, dtypes = envs.action_space.sample(), [np.dtype(code) for code in "?Bfdq"]

    def run():
        for _ in range(300):
            envs.reset()
            envs.send(actions)
            envs.recv()
            envs.step(actions)
        gc.collect()
        return [sys.getrefcount(each) for each in (actions, *dtypes)], tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (counts, size), (later_counts, later_size) = run(), run()
    finally:
        tracemalloc.stop()
    assert np.abs(np.subtract(later_counts, counts)).max() < 100
    assert later_size - size < 30_000
