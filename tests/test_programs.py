"""The examples, and what an import does."""

import shutil
import subprocess
import sys

import gymnasium
import pytest

from examples import action_chunks
from spacecodec.vector import AsyncVectorEnv
from tests.helpers import ROOT, run_python


@pytest.mark.parametrize(
    "name",
    [
        "custom_vector_env",
        "meta_learning",
        "first_ready",
        "replay_buffer",
        "evaluation",
        "action_chunks",
        "text_episodes",
    ],
)
def test_an_example_runs_and_passes_its_own_checks(name):
    assert run_python(ROOT / "examples" / f"{name}.py").stdout


class Logged(gymnasium.Wrapper):
    """Keeps the seed, the options and the (observation, action, reward) of every step, for each episode."""

    def __init__(self, env):
        super().__init__(env)
        self.log = []

    def reset(self, *, seed=None, options=None):
        self.log.append((seed, options, []))
        self.observation, info = self.env.reset(seed=seed, options=options)
        return self.observation, info

    def step(self, action):
        result = self.env.step(action)
        self.log[-1][2].append((self.observation, action, result[1]))
        self.observation = result[0]
        return result


def logs(envs):
    return [episode for log in envs.get_attr("log") for episode in log]


def test_the_policy_is_asked_once_for_each_chunk_and_the_chunk_is_executed():
    asked = []

    def policy(observations):
        asked.extend(observations.tolist())
        return [[number % 3, 0, 2] for number in range(len(asked) - len(observations), len(asked))]

    env_fns = [lambda n=n: Logged(gymnasium.make("MountainCar-v0", max_episode_steps=n)) for n in (4, 6, 8, 11)]
    with AsyncVectorEnv(env_fns) as envs:
        assert set(action_chunks.run(envs, policy, 30)) <= {-4, -6, -8, -11}
        chunks = [steps[first : first + 3] for *_, steps in logs(envs) for first in range(0, len(steps), 3)]
    assert sorted(asked) == sorted(chunk[0][0].tolist() for chunk in chunks)
    for chunk in chunks:
        assert [action for _, action, _ in chunk] == [asked.index(chunk[0][0].tolist()) % 3, 0, 2][: len(chunk)]


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(ROOT / "spacecodec", tmp_path / "spacecodec", ignore=unbuilt, copy_function=shutil.copy)
    result = subprocess.run([sys.executable, "-c", "import spacecodec"], cwd=tmp_path, capture_output=True, text=True)
    assert "make build" in result.stderr


def test_importing_loads_no_framework_and_no_wrapper():
    loaded = run_python("-c", "import sys, spacecodec.vector; print(*sys.modules)").stdout.split()
    assert not {"torch", "jax", "ray", "stable_baselines3", "spacecodec.wrappers"} & set(loaded)
