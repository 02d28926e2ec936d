"""What an `env_fn` may hold, and what it may not be or return."""

import multiprocessing
from functools import partial

import gymnasium
import pettingzoo
import pytest
from gymnasium import spaces

import spacecodec
from spacecodec.vector import AsyncVectorEnv, make_vec
from tests.envs import Counter, Scripted
from tests.helpers import run_python, script
from tests.systems import QUICK, START_METHODS, kill_self
from tests.vector.programs import PRELUDE


@pytest.mark.filterwarnings("ignore:The worker of")
@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("num_workers", [1, 2])
def test_handles_reach_the_workers_and_their_replacements(method, num_workers):
    context, space = multiprocessing.get_context(method), spaces.Discrete(9)
    queue, count, raw, lock = context.Queue(), context.Value("i"), context.RawArray("i", 2), context.Lock()
    (ours, theirs), buffer = context.Pipe(), spacecodec.allocate(space, 2)

    def report(label):
        with lock:
            count.value += 1
            raw[label] = count.value
            theirs.send(label)
        spacecodec.write(space, label + 5, buffer, label)
        queue.put(label)

    env_fns = [partial(Counter, traps={"init": partial(report, label)}) for label in range(2)]
    with AsyncVectorEnv(env_fns, context=method, num_workers=num_workers, max_restarts=1) as envs:
        assert {queue.get(timeout=20), queue.get(timeout=20)} == {ours.recv(), ours.recv()} == {0, 1}
        assert (count.value, sorted(raw), spacecodec.read(space, buffer).tolist()) == (2, [1, 2], [5, 6])
        queue.put(None)  # once this is through, the worker cannot die with the queue's lock
        queue.get(timeout=20)
        envs.reset()
        envs.call_each("arm", [("step", kill_self)], env_ids=[1])
        envs.step([0, 0])
        assert count.value == 2 + 2 // num_workers


def test_dict_keys_whose_repr_differs_between_processes_keep_their_leaves(tmp_path):
    source = """
        import dataclasses, spacecodec
        from gymnasium import spaces
        @dataclasses.dataclass(frozen=True)
        class Team:
            members: frozenset
        class Opaque:
            def __init__(self, name):
                self.name = name
            __eq__ = lambda self, other: self.name == getattr(other, "name", None)
            __hash__ = lambda self: hash(self.name)
        SETS = [frozenset(pair) for pair in zip("abcdefghijkl", "zyxwvutsrqpo")]
        def parts(keys):
            return spaces.Dict([(key, spaces.Discrete(99)) for key in keys]), {key: i for i, key in enumerate(keys)}
        def make(keys):
            space, observation = parts(keys)
            return Scripted(space, obs=observation)
        def fill(buffer):
            space, observation = parts([*SETS, *map(Team, SETS)])
            spacecodec.write(space, observation, buffer, 0)
        if __name__ == "__main__":
            keys = [*SETS, *map(Team, SETS)]
            buffer = spacecodec.allocate(parts(keys)[0], 1)
            child = multiprocessing.get_context("spawn").Process(target=fill, args=(buffer,))
            child.start()
            child.join()
            assert spacecodec.read(parts(keys)[0], buffer, 0) == parts(keys)[1]
            keys += map(Opaque, "abcdefgh")
            with AsyncVectorEnv([partial(make, keys)], context="spawn") as envs:
                envs.reset()
                observations = envs.step([0])[0]
            assert [observations[key][0] for key in keys] == list(range(len(keys)))
    """
    assert run_python(script(tmp_path, PRELUDE + source)).stderr == ""


class Agents(pettingzoo.ParallelEnv):
    possible_agents = ["a"]


class OldReset(Scripted):
    def reset(self):
        return self.first


class OldResult(Scripted):
    def reset(self, **_):
        return self.first

    def step(self, action):
        return self.first, 0.0, False, {}


class OldStep(OldResult):
    reset = Scripted.reset


def with_old_spaces():
    env = Scripted()
    env.action_space = type("Discrete", (), {"__module__": "gym.spaces.discrete"})()
    return env


VECTOR = partial(gymnasium.make_vec, "CartPole-v1", 2, "sync")


@pytest.mark.parametrize(
    ("env_fns", "error", "advice"),
    [
        (VECTOR, TypeError, r"spacecodec\.vector\.make_vec"),
        (lambda: [VECTOR()], TypeError, r"spacecodec\.vector\.make_vec"),
        (lambda: [VECTOR], TypeError, r"spacecodec\.vector\.make_vec"),
        (lambda: [partial(gymnasium.make_vec, "CartPole-v1")], AssertionError, r"spacecodec\.vector\.make_vec"),
        (lambda: [partial(gymnasium.make_vec, "CartPole-v1", 2, "async")], AssertionError, "daemon=False.*make_vec"),
        (Counter, TypeError, "list of functions"),
        (lambda: Counter, TypeError, "list of functions"),
        (lambda: [Counter()], TypeError, r"lambda: gymnasium\.make"),
        (lambda: [lambda: None], TypeError, "returned None"),
        (lambda: [lambda: Counter], TypeError, "not an environment"),
        (lambda: [Agents], TypeError, "PettingZoo.*Wrap it"),
        (lambda: [with_old_spaces], TypeError, "old Gym.*shimmy"),
        (lambda: [OldReset], TypeError, "old Gym API.*shimmy"),
        (lambda: [OldResult], ValueError, "`reset` returned.*old Gym API"),
        (lambda: [OldStep], ValueError, "4 values.*old Gym API"),
        (lambda: [lambda: gymnasium.wrappers.TimeLimit(OldStep(), 9)], ValueError, "got 4.*old Gym API"),
    ],
)
def test_what_is_not_a_list_of_gymnasium_factories_gets_advice(env_fns, error, advice):
    with pytest.raises(error, match=advice), AsyncVectorEnv(env_fns(), context=QUICK) as envs:  # noqa: PT012
        envs.reset()
        envs.step([0])


@pytest.mark.parametrize("make_vec", [gymnasium.make_vec, make_vec], ids=["gymnasium", "ours"])
def test_make_vec_takes_gymnasiums_spellings(make_vec):
    wrappers = [partial(gymnasium.wrappers.TimeLimit, max_episode_steps=1)]
    for envs in (
        make_vec("CartPole-v1", 2, "async", {"copy": False}, wrappers),
        make_vec(
            id="CartPole-v1", num_envs=2, vectorization_mode="async", vector_kwargs={"copy": False}, wrappers=wrappers
        ),
    ):
        envs.reset()
        assert (envs.copy, envs.step([0, 0])[3].tolist()) == (False, [True, True])
        envs.close()


def test_make_vec_keeps_its_own_spelling():
    with make_vec(id="CartPole-v1", num_envs=2) as envs:
        assert envs.num_envs == 2


def test_make_vec_says_where_an_option_of_the_vector_environment_goes():
    with pytest.raises(TypeError, match=r"vector_kwargs=\{'num_workers': 2\}"):
        make_vec("CartPole-v1", 2, num_workers=2)
