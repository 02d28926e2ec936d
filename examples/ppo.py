"""Solves CartPole with PPO. Needs torch."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from spacecodec.vector import make_vec
from spacecodec.wrappers import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

NUM_ENVS, HORIZON, EPOCHS, MINIBATCH = 16, 64, 8, 256
GAMMA, LAMBDA, CLIP = 0.98, 0.9, 0.2
SOLVED = 475


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


@torch.no_grad()
def collect(envs, observations, actor, critic):
    rows = []
    for _ in range(HORIZON):
        states = torch.from_numpy(observations)  # safe to keep: no later step changes a batch
        policy = Categorical(logits=actor(states))
        actions = policy.sample()
        observations, rewards, terminations, truncations, infos = envs.step(actions.numpy())
        dones, following = terminations | truncations, observations.copy()
        if dones.any():  # `observations` starts the next episodes
            following[dones] = np.stack(infos["final_obs"][dones])
        values, next_values = critic(states)[:, 0], critic(torch.from_numpy(following))[:, 0]
        errors = torch.from_numpy(rewards).float() + GAMMA * next_values * torch.from_numpy(~terminations) - values
        rows.append((states, actions, policy.log_prob(actions), values, errors, torch.from_numpy(dones)))
    states, actions, log_probs, values, advantages, dones = map(torch.stack, zip(*rows, strict=True))
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += GAMMA * LAMBDA * advantages[t + 1] * ~dones[t]
    return observations, [part.flatten(0, 1) for part in (states, actions, log_probs, advantages, values + advantages)]


def learn(batch, actor, critic, optimizer):
    for _ in range(EPOCHS):
        for chosen in torch.randperm(NUM_ENVS * HORIZON).split(MINIBATCH):
            states, actions, log_probs, advantages, targets = (part[chosen] for part in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            ratios = (Categorical(logits=actor(states)).log_prob(actions) - log_probs).exp()
            gain = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
            optimizer.zero_grad()
            (nn.functional.mse_loss(critic(states)[:, 0], targets) - gain).backward()
            optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    options = {"num_workers": "auto", "autoreset_mode": "SameStep"}
    recorded = RecordEpisodeStatistics(make_vec("CartPole-v1", NUM_ENVS, vector_kwargs=options))
    with NormalizeReward(NormalizeObservation(recorded, clip=10), gamma=GAMMA) as envs:
        actor, critic = network(2), network(1)
        optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
        observations, returns = envs.reset(seed=0)[0], recorded.return_queue
        for update in range(1, 301):
            observations, batch = collect(envs, observations, actor, critic)
            learn(batch, actor, critic, optimizer)
            if len(returns) == 100 and np.mean(returns) >= SOLVED:
                print(f"Solved after {update * NUM_ENVS * HORIZON:,} steps.")
                break
        else:
            raise SystemExit(f"Not solved: the last 100 episodes averaged {np.mean(returns):.0f}.")
