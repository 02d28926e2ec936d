"""Executes chunks of actions, and asks the policy only for the environments whose chunk has run out."""

from collections import deque

import numpy as np

from spacecodec.vector import make_vec

CHUNK_LENGTH = 4


def policy(observations):
    """A chunk of pushes for each car: in the direction in which it is rolling."""
    return np.repeat(np.where(observations[:, 1:] < 0, 0, 2), CHUNK_LENGTH, axis=1)


def run(envs, policy, episodes):
    """The returns of the first `episodes` to end. Each environment goes on as soon as its own step is done."""
    chunks: list[deque] = [deque() for _ in range(envs.num_envs)]
    returns: list[float] = []
    totals = np.zeros(envs.num_envs)
    envs.send_reset(seed=0)
    while len(returns) < episodes:
        steps = envs.recv(max(1, len(envs.ready_ids)))
        for env_id in steps.env_ids[steps.is_first]:
            totals[env_id] = 0
            chunks[env_id].clear()  # the rest was meant for the episode before
        totals[steps.env_ids] += steps.rewards
        ended = steps.terminations | steps.truncations
        returns.extend(totals[steps.env_ids[ended]])
        envs.send_reset(steps.env_ids[ended])

        live, observations = steps.env_ids[~ended], steps.observations[~ended]
        if rows := [row for row, env_id in enumerate(live) if not chunks[env_id]]:
            for env_id, chunk in zip(live[rows], policy(observations[rows]), strict=True):
                chunks[env_id].extend(chunk)
        envs.send([chunks[env_id].popleft() for env_id in live], live)
    envs.recv()
    return returns[:episodes]


if __name__ == "__main__":
    with make_vec("MountainCar-v0", 8) as envs:
        returns = run(envs, policy, 20)
    assert np.mean(returns) > -150
    print(f"mean return of {len(returns)} episodes: {np.mean(returns):.1f}")
