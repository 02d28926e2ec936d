"""One test body for Stable-Baselines3's `SubprocVecEnv` and for ours."""

import contextlib
import multiprocessing
import warnings
from functools import partial

import moviepy
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import vec_env

from spacecodec import EncodeError
from spacecodec.sb3 import SubprocVecEnv
from tests.envs import Counter, Objectives, Scripted, counters
from tests.helpers import assert_same
from tests.systems import QUICK, kill_self

BYTES = spaces.Box(0, 255, (2,), np.uint8)
FRACTIONS = np.array([0.5, 300], np.float32)


@pytest.fixture(params=[vec_env.SubprocVecEnv, SubprocVecEnv], ids=["original", "ours"])
def make(request):
    with contextlib.ExitStack() as stack:
        yield lambda env_fns: stack.enter_context(contextlib.closing(request.param(env_fns)))


class Fast(Counter):
    metadata = {**Counter.metadata, "render_fps": 50}


def test_a_video_has_the_environments_frame_rate(make, tmp_path):
    envs = make([Fast])
    assert envs.metadata == {"render_modes": ["human", "rgb_array"]}
    recorder = vec_env.VecVideoRecorder(envs, str(tmp_path), lambda step: step == 0, video_length=4)
    recorder.reset()
    for _ in range(5):
        recorder.step(np.zeros(1, int))
    with moviepy.VideoFileClip(recorder.video_path) as video:
        assert video.fps == 50


@pytest.mark.parametrize(
    ("space", "observations", "expected", "path"),
    [
        (BYTES, [np.ones(2, np.float32), FRACTIONS], np.array([[1, 1], FRACTIONS], np.float32), ""),
        (BYTES, [np.ones(3, np.uint8)] * 2, np.ones((2, 3), np.uint8), "(3,)"),
        (
            spaces.Dict(fits=BYTES, odd=BYTES),
            [{"fits": np.ones(2, np.uint8), "odd": FRACTIONS}] * 2,
            {"fits": np.ones((2, 2), np.uint8), "odd": np.stack([FRACTIONS] * 2)},
            "['odd']",
        ),
        (
            spaces.Tuple([BYTES, spaces.Text(3)]),
            [(FRACTIONS, "a"), (FRACTIONS, "bcd")],
            (np.stack([FRACTIONS] * 2), np.array(["a", "bcd"])),
            "[0]",
        ),
    ],
    ids=["floats", "grown", "dict", "tuple"],
)
def test_an_observation_that_does_not_fit_is_delivered_with_one_warning(make, space, observations, expected, path):
    envs = make([partial(Scripted, space, obs=observation) for observation in observations])
    envs.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            batch, _, _, infos = envs.step(np.zeros(2, int))
            assert_same(dict(batch) if isinstance(batch, dict) else batch, expected)
            assert list(infos) == [{"TimeLimit.truncated": False}] * 2
    assert [path in str(each.message) for each in caught] == [True] * isinstance(envs, SubprocVecEnv)


def test_strings_come_as_an_array(make):
    envs = make([partial(Scripted, spaces.Text(5), obs=text) for text in ("ab", "cde")])
    envs.reset()
    assert_same(envs.step(np.zeros(2, int))[0], np.array(["ab", "cde"]))


class Terse(Scripted):
    def reset(self, **_):
        return FRACTIONS, None


@pytest.mark.filterwarnings("ignore:An observation")
@pytest.mark.parametrize("space", [BYTES, spaces.Box(0, 999, (2,))], ids=["misfit", "fit"])
def test_a_reset_info_that_is_not_a_dict_is_kept(make, space):
    envs = make([partial(Terse, space, obs=FRACTIONS + 1, terminated=True, info={"x": 1})])
    assert_same((envs.reset(), list(envs.reset_infos)), (FRACTIONS[None], [None]))
    batch, _, _, (info,) = envs.step(np.zeros(1, int))
    assert_same((batch, list(envs.reset_infos)), (FRACTIONS[None], [None]))
    assert_same(info, {"x": 1, "TimeLimit.truncated": False, "terminal_observation": FRACTIONS + 1})


def test_a_reward_may_be_a_vector(make):
    envs = make([partial(Objectives, 0, 1), partial(Objectives, 1)])
    envs.reset()
    _, rewards, _, infos = envs.step(np.array([4, 6]))
    assert_same(rewards, np.array([[2, 0], [3, 1]], np.float32))
    assert list(infos[1]) == ["steps", "TimeLimit.truncated"]


def test_observations_that_the_original_cannot_stack_are_refused_with_their_path():
    space = spaces.Dict(a=BYTES)
    for observation in ({"a": np.ones(3)}, {"b": 1}):
        with contextlib.closing(
            SubprocVecEnv([partial(Scripted, space), partial(Scripted, space, obs=observation)])
        ) as envs:
            envs.reset()
            with pytest.raises(EncodeError, match=r"\['a'\].*environment 1"):
                envs.step(np.zeros(2, int))


@pytest.mark.filterwarnings("ignore:An observation", "ignore:The worker of")
def test_a_restart_ends_on_the_observation_that_did_not_fit():
    with contextlib.closing(SubprocVecEnv([partial(Terse, BYTES, obs=kill_self)], max_restarts=1)) as envs:
        envs.reset()
        assert_same(envs.step(np.zeros(1, int))[3][0]["terminal_observation"], FRACTIONS)


def start_a_child():
    child = multiprocessing.get_context(QUICK).Process()
    child.start()
    child.join()
    return child.exitcode


def test_without_daemon_an_environment_may_have_children():
    with contextlib.closing(SubprocVecEnv(counters(1), daemon=False)) as envs:
        assert envs.env_method("run", start_a_child) == [0]


def test_none_of_the_originals_public_code_is_inherited():
    names = [name for name in vars(vec_env.SubprocVecEnv) if not name.startswith("_")]
    assert {*names, "__init__"} - {*vars(SubprocVecEnv)} == set()
    assert "step_wait" in names
