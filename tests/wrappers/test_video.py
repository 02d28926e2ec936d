import sys
from functools import partial

import av
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from spacecodec.evaluation import evaluate
from spacecodec.pettingzoo import AgentsAsEnvs, ParallelVectorEnv
from spacecodec.vector import AsyncVectorEnv
from spacecodec.wrappers import RecordEpisodeStatistics, RecordVideo
from tests.agents.envs import Staggered
from tests.envs import Counter
from tests.helpers import run_python, script
from tests.systems import QUICK
from tests.wrappers.plays import in_process

LENGTHS, ZEROS = [2, 3, 4], [0, 0, 0]


class Dimmer(Counter):
    """Its frame, which it draws over, has odd sides and is 40 brighter with each step."""

    renders, frame = 0, None

    def render(self):
        self.renders, self.frame = (
            self.renders + 1,
            np.empty((15, 21, 3), np.uint8) if self.frame is None else self.frame,
        )
        self.frame[:] = 40 * self.steps
        return self.frame


DIMMERS = [partial(Dimmer, label, length) for label, length in enumerate(LENGTHS)]


def frames_of(path):
    """PyAV keeps this thread's scaler. With threads of its own, that would hang a fork from any other thread."""
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24", threads=1) for frame in file.decode(video=0)]


def films(folder):
    """By name, the step that each frame shows."""
    return {path.stem: [round(frame.mean() / 40) for frame in frames_of(path)] for path in folder.iterdir()}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_episode_of_an_evaluation_is_filmed_from_first_frame_to_last(make_both, mode, tmp_path):
    with RecordVideo(make_both(DIMMERS[1:2] * 3, autoreset_mode=mode), tmp_path, env_ids=[0, 2]) as envs:
        evaluate(envs, lambda _: ZEROS, 4)
        assert envs.get_attr("renders")[1] == 0
    assert films(tmp_path) == {f"env-{env}-episode-{number}": [0, 1, 2, 3] for env, number in [(0, 0), (0, 1), (2, 0)]}
    with av.open(str(tmp_path / "env-2-episode-0.mp4")) as file:
        assert file.streams.video[0].average_rate == Counter.metadata["render_fps"]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_only_chosen_episodes_are_rendered_under_send_and_recv(make_both, mode, tmp_path):
    with RecordVideo(make_both(DIMMERS, autoreset_mode=mode), tmp_path, [1], lambda episode: episode == 1) as envs:
        envs.reset()
        for _ in range(14):
            envs.send(ZEROS)
            envs.recv(env_ids=[1])
            envs.recv()
        assert envs.get_attr("renders") == (0, 4, 0)
        assert films(tmp_path) == {"env-1-episode-1": [0, 1, 2, 3]}


def test_a_reset_and_closing_finish_a_film_and_none_is_overwritten(tmp_path):
    for steps in (1, 2):
        with RecordEpisodeStatistics(RecordVideo(in_process(DIMMERS), tmp_path / "new", [2])) as envs:
            for _ in range(2):
                envs.reset()
                for _ in range(steps):
                    envs.step(ZEROS)
    expected = {"0": [0, 1], "1": [0, 1], "0-2": [0, 1, 2], "1-2": [0, 1, 2]}
    assert films(tmp_path / "new") == {f"env-2-episode-{name}": steps for name, steps in expected.items()}


@pytest.mark.filterwarnings("ignore:The worker of")
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_restart_ends_the_film_and_the_next_is_whole(mode, tmp_path):
    with RecordVideo(AsyncVectorEnv(DIMMERS[:1], context=QUICK, max_restarts=1, autoreset_mode=mode), tmp_path) as envs:
        envs.reset()
        envs.step([0])
        envs.unwrapped.processes[0].kill()
        for _ in range(3 + (mode is AutoresetMode.NEXT_STEP)):
            envs.step([0])
    assert films(tmp_path) == {"env-0-episode-0": [0, 1], "env-0-episode-1": [0, 1, 2]}


class Arena(Staggered):
    render_mode = "rgb_array"

    def render(self):
        return np.full((16, 16, 4), 40 * self.time, np.uint8)


@pytest.mark.parametrize("wrap", [lambda envs: envs, AgentsAsEnvs])
def test_a_game_of_many_agents_is_filmed(wrap, tmp_path):
    with RecordVideo(wrap(ParallelVectorEnv([Arena], num_workers=0, autoreset_mode="SameStep")), tmp_path) as envs:
        evaluate(envs, lambda _: envs.action_space.sample(), 1)
    assert films(tmp_path) == {"env-0-episode-0": [0, 1, 2, 3]}


def test_another_librarys_vector_environment_is_filmed_unless_it_hides_the_last_frame(tmp_path):
    with RecordVideo(SyncVectorEnv(DIMMERS), tmp_path) as envs:
        envs.reset()
        for _ in range(3):
            envs.step(ZEROS)
    assert films(tmp_path) == {"env-0-episode-0": [0, 1, 2]}
    with pytest.raises(ValueError, match="before an episode's last frame can be had"):
        RecordVideo(SyncVectorEnv(DIMMERS, autoreset_mode=AutoresetMode.SAME_STEP), tmp_path)


def test_what_is_missing_is_an_error_at_the_start(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match='render_mode="rgb_array", not None'):
        RecordVideo(in_process([partial(gymnasium.make, "CartPole-v1")]), tmp_path)
    with pytest.raises(ValueError, match="range 0 to 2"):
        RecordVideo(in_process(DIMMERS), tmp_path, [3])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ModuleNotFoundError, match="RecordVideo needs `pip install av`"):
        RecordVideo(in_process(DIMMERS), tmp_path)


def test_a_program_that_never_closes_leaves_a_whole_file(tmp_path):
    source = """
        import sys
        from tests.wrappers.test_video import *

        envs = RecordVideo(in_process(DIMMERS), sys.argv[1])
        envs.reset()
        envs.step(ZEROS)
    """
    run_python(script(tmp_path, source), tmp_path / "films")
    assert films(tmp_path / "films") == {"env-0-episode-0": [0, 1]}


def test_several_films_may_need_one_last_frame(tmp_path):
    rows = AgentsAsEnvs(ParallelVectorEnv([Arena], num_workers=0, autoreset_mode="SameStep"))
    with RecordVideo(RecordVideo(rows, tmp_path, env_ids=[1, 2]), tmp_path) as envs:
        evaluate(envs, lambda _: envs.action_space.sample(), 1)
    assert films(tmp_path) == {f"env-{row}-episode-0": [0, 1, 2, 3] for row in range(3)}


def test_the_trigger_is_asked_once_for_each_episode(tmp_path):
    asked = []
    with RecordVideo(in_process(DIMMERS[:1], autoreset_mode="SameStep"), tmp_path, [0], asked.append) as envs:
        evaluate(envs, lambda _: [0], 3)
    assert asked == [0, 1, 2, 3]
