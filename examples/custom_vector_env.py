"""A vector environment of your own, built on `write` and `read` alone."""

import multiprocessing
from functools import partial

import gymnasium as gym
import numpy as np

import spacecodec


def work(env_fn, index, observations, pipe):
    env = env_fn()
    while (request := pipe.recv()) is not None:
        command, argument = request
        if command == "reset":
            (observation, _), reward, done = env.reset(seed=argument), 0.0, False
        else:
            observation, reward, terminated, truncated, _ = env.step(argument)
            if done := terminated or truncated:
                observation, _ = env.reset()
        spacecodec.write(env.observation_space, observation, observations, index)
        pipe.send((reward, done))


class TinyVectorEnv:
    def __init__(self, env_fns, space):
        self.space, self.buffer = space, spacecodec.allocate(space, len(env_fns))
        self.pipes = []
        for index, env_fn in enumerate(env_fns):
            ours, theirs = multiprocessing.Pipe()
            multiprocessing.Process(target=work, args=(env_fn, index, self.buffer, theirs), daemon=True).start()
            theirs.close()
            self.pipes.append(ours)

    def reset(self, seed):
        return self._ask("reset", range(seed, seed + len(self.pipes)))[0]

    def step(self, actions):
        return self._ask("step", actions)

    def close(self):
        for pipe in self.pipes:
            pipe.send(None)

    def _ask(self, command, arguments):
        for pipe, argument in zip(self.pipes, arguments, strict=True):
            pipe.send((command, argument))
        rewards, dones = zip(*[pipe.recv() for pipe in self.pipes], strict=True)
        return spacecodec.read(self.space, self.buffer, copy=True), np.array(rewards), np.array(dones)


if __name__ == "__main__":
    env_fn = partial(gym.make, "Blackjack-v1")
    envs = TinyVectorEnv([env_fn] * 4, env_fn().observation_space)
    hands, _, _ = envs.reset(seed=0)
    assert hands.tolist() == [env_fn().reset(seed=seed)[0][0] for seed in range(4)]
    print("hands", hands, "won", envs.step([0, 0, 0, 0])[1])
    envs.close()
