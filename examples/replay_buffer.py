"""A replay buffer for any space, which collector processes fill while the learner samples it."""

import multiprocessing

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import spacecodec


class ReplayBuffer:
    """A ring of transitions for each collector. The lock keeps the learner from drawing a half-written one."""

    def __init__(self, env, capacity, collectors):
        observations, reward = env.observation_space, spaces.Box(-np.inf, np.inf, ())
        self.space = spaces.Dict(
            obs=observations, action=env.action_space, reward=reward, next_obs=observations, done=spaces.Discrete(2)
        )
        self.slots = spacecodec.allocate(self.space, (capacity, collectors))
        self.added = multiprocessing.Array("q", collectors)

    def add(self, collector, **transition):
        with self.added.get_lock():
            row = self.added[collector] % self.slots.shape[0]
            spacecodec.write(self.space, transition, self.slots, (row, collector))
            self.added[collector] += 1

    def sample(self, size, rng):
        with self.added.get_lock():
            filled = np.minimum(self.added[:], self.slots.shape[0])
            columns = rng.choice(len(filled), size, p=filled / filled.sum())
            return spacecodec.read(self.space, self.slots, (rng.integers(filled[columns]), columns))


def collect(replay, collector, steps):
    env = gym.make("Blackjack-v1")
    obs, _ = env.reset(seed=collector)
    for _ in range(steps):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        replay.add(collector, obs=obs, action=action, reward=reward, next_obs=next_obs, done=terminated)
        obs = env.reset()[0] if terminated or truncated else next_obs


if __name__ == "__main__":
    replay, rng = ReplayBuffer(gym.make("Blackjack-v1"), capacity=2000, collectors=2), np.random.default_rng(0)
    collect(replay, 0, 100)  # something to sample from the start
    collectors = [multiprocessing.Process(target=collect, args=(replay, i, 5000)) for i in range(2)]
    for collector in collectors:
        collector.start()
    sticking: list[float] = []
    while not sticking or any(collector.is_alive() for collector in collectors):
        batch = replay.sample(256, rng)
        stuck = spacecodec.take(replay.space, batch, batch["action"] == 0)
        assert stuck["done"].all()  # sticking ends the game, with the hand as it was
        assert np.array_equal(stuck["obs"], stuck["next_obs"])
        sticking.append(stuck["reward"].mean())
    assert replay.added[:] == [5100, 5000]
    print(f"Over {len(sticking)} batches, sticking at random paid {np.mean(sticking):.2f} a game")
