"""A rollout loop that never waits for the slowest environment, and whose policy always sees one shape."""

import numpy as np

from spacecodec.vector import make_vec

NUM_ENVS, BATCH_SIZE, BATCHES = 8, 4, 1000


def policy(observations):
    """Pushes the cart under the pole."""
    return (observations[:, 2] + observations[:, 3] > 0).astype(np.int64)


if __name__ == "__main__":
    with make_vec("CartPole-v1", NUM_ENVS) as envs:
        observations = envs.reset(seed=0)[0]
        envs.send(policy(observations))
        rewards, transitions = np.zeros(NUM_ENVS), 0
        for _ in range(BATCHES):
            steps = envs.recv(BATCH_SIZE)
            rewards[steps.env_ids] += steps.rewards
            transitions += steps.is_transition.sum()  # the other rows are autoresets
            envs.send(policy(steps.observations), steps.env_ids)
        envs.recv()
    assert rewards.sum() == transitions > 0.95 * BATCHES * BATCH_SIZE
    print("reward by environment", rewards)
