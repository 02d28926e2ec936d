"""Solves CartPole with DQN, n-step returns and priorities. It is killed on the way, and resumes. Needs torch."""

import copy
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from spacecodec.replay import RecordTransitions, ReplayBuffer
from spacecodec.vector import make_vec
from spacecodec.wrappers import RecordEpisodeStatistics

NUM_ENVS, STEPS, CHECKPOINT_STEPS, SOLVED = 8, 15_000, 1000, 475


def learn(replay, online, target, optimizer):
    batch = replay.sample(128, n_step=20, gamma=0.99, beta=0.5)
    before, after, actions = map(torch.from_numpy, (batch.observations, batch.next_observations, batch.actions))
    with torch.no_grad():
        next_values = target(after).gather(1, online(after).argmax(1, keepdim=True))[:, 0].numpy()
    targets = torch.from_numpy(batch.rewards + batch.discounts * next_values)
    errors = online(before).gather(1, actions[:, None])[:, 0] - targets
    optimizer.zero_grad()
    (torch.from_numpy(batch.weights) * errors**2).mean().backward()
    optimizer.step()
    replay.set_priorities(batch.ids, (errors.abs() + 0.01) ** 0.6)


def train(folder):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    online = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer, first = torch.optim.Adam(online.parameters(), 2e-3, fused=True), 0
    bare = make_vec("CartPole-v1", NUM_ENVS, vector_kwargs={"num_workers": 0})
    replay = ReplayBuffer(bare.single_observation_space, bare.single_action_space, 100_000, NUM_ENVS, seed=0)
    if (folder / "model.pt").exists():
        first, weights, moments = torch.load(folder / "model.pt")
        online.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        replay.load(folder / "replay")
        print(f"Resuming at step {first * NUM_ENVS:,}, with {len(replay):,} transitions.")

    with RecordEpisodeStatistics(RecordTransitions(bare, replay), buffer_length=20) as envs:
        observations, target = envs.reset(seed=first)[0], copy.deepcopy(online)
        for step in range(first + 1, STEPS):
            explores = torch.rand(NUM_ENVS) < max(1 - step / 1500, 0.01)
            greedy = online(torch.from_numpy(observations)).argmax(1)
            observations = envs.step(torch.where(explores, torch.randint(2, (NUM_ENVS,)), greedy).numpy())[0]
            if len(replay) >= 1000:
                learn(replay, online, target, optimizer)
            if step % 25 == 0:
                target.load_state_dict(online.state_dict())
            if step % CHECKPOINT_STEPS == 0:
                replay.save(folder / "replay")
                torch.save((step, online.state_dict(), optimizer.state_dict()), folder / "new.pt")
                (folder / "new.pt").replace(folder / "model.pt")
            if len(envs.return_queue) == 20 and np.mean(envs.return_queue) >= SOLVED:
                return print(f"Solved after {step * NUM_ENVS:,} steps.")
    raise SystemExit(f"Not solved: the last 20 episodes averaged {np.mean(envs.return_queue):.0f}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        run = multiprocessing.Process(target=train, args=(Path(name),))
        run.start()
        while run.is_alive() and not Path(name, "model.pt").exists():
            time.sleep(0.05)
        run.kill()
        run.join()
        print("Killed after its first checkpoint.")
        train(Path(name))
