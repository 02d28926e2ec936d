"""A replacement gets the attributes that were set in the environment that it replaces."""

import multiprocessing

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from tests.envs import Counter, counters
from tests.vector.test_restarts import kill

pytestmark = pytest.mark.filterwarnings("ignore:The worker of:RuntimeWarning")


class Tuned(Counter):
    """It notes the `length` that each reset finds. Its `level` is checked, and its `goal` needs an episode."""

    def reset(self, **arguments):
        self.found = [*getattr(self, "found", []), self.length]
        return super().reset(**arguments)

    @property
    def level(self):
        return self.note

    @level.setter
    def level(self, level):
        self.note = self.length = level // 1

    @property
    def goal(self):
        return self._goal

    @goal.setter
    def goal(self, goal):
        self._goal = goal + self.found[0] * 0


def restart(envs):
    kill(envs, 0)
    for _ in range(2):
        envs.step(envs.action_space.sample())


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_latest_values_are_there_before_the_first_reset_of_each_replacement(make_any, mode):
    envs = make_any([Tuned] * 2, max_restarts=2, autoreset_mode=mode)
    envs.reset()
    envs.set_attr("length", 50)
    envs.set_attr("level", [60, 61])
    envs.set_attr("length", [70], env_ids=[0])
    for _ in range(2):
        restart(envs)
        assert envs.apply(lambda env: (env.found[0], env.level), env_ids=[0]) == ((70, 60),)
    assert envs.get_attr("length") == (70, 61)


def test_a_value_is_kept_as_it_was_set_and_one_that_was_refused_is_not_kept(make):
    envs, values = make([Tuned] * 2, max_restarts=1), np.zeros(2)
    envs.reset()
    envs.set_attr("level", 5)
    with pytest.raises(TypeError, match="//"):
        envs.set_attr("level", ["high", 6])
    envs.set_attr("weights", values)
    values += 1
    kill(envs, 1)
    restart(envs)
    assert envs.get_attr("level") == (5, 6)
    assert np.array(envs.get_attr("weights")).tolist() == [[0, 0]] * 2


def test_a_setter_that_needs_an_episode_gets_one(make):
    envs = make([Tuned], max_restarts=1)
    envs.reset()
    envs.set_attr("goal", 3)
    restart(envs)
    assert envs.get_attr("goal") == (3,)


def test_what_is_set_through_wrappers_reaches_the_same_layer(make):
    envs = make([lambda: gymnasium.make("Pendulum-v1")], max_restarts=1)
    envs.reset()
    envs.call("set_wrapper_attr", "g", 1.6)
    envs.set_attr("state", np.zeros(2))  # which a new Pendulum lacks
    restart(envs)
    envs.set_attr("state", np.ones(2))
    assert envs.apply(lambda env: (env.unwrapped.g, env.unwrapped.state.tolist())) == ((1.6, [1, 1]),)


def test_a_connection_is_handed_over_again_unless_it_has_been_closed(make):
    envs, (ours, theirs) = make(counters(1), max_restarts=2), multiprocessing.Pipe()
    envs.reset()
    envs.set_attr("note", theirs)
    restart(envs)
    envs.apply(lambda env: env.note.send("again"))
    assert ours.recv() == "again"
    theirs.close()
    with pytest.warns(RuntimeWarning, match="'note' cannot be set again in environment 0"):
        restart(envs)


def test_a_value_that_the_replacement_refuses_is_an_error(make, tmp_path):
    class Reader(Counter):
        path = property(None, lambda self, path: path.read_text())

    envs, path = make([Reader], max_restarts=1), tmp_path / "level"
    envs.reset()
    path.touch()
    envs.set_attr("path", path)
    path.unlink()
    with pytest.raises(RuntimeError, match="'path' could not be set again: FileNotFoundError"):
        restart(envs)


def test_an_attribute_that_the_first_reset_creates_keeps_its_value(make):
    class Lazy(Counter):
        def reset(self, **arguments):
            self.level = getattr(self, "level", 0)
            return super().reset(**arguments)

    envs = make([lambda: gymnasium.Wrapper(Lazy())], max_restarts=1)
    envs.reset()
    envs.set_attr("level", 5)
    restart(envs)
    assert envs.apply(lambda env: env.unwrapped.level) == (5,)
