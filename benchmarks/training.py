"""A whole PPO script for continuous actions, which every contender runs over its own vector environment."""

import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn
from torch.distributions import Normal

HORIZON, EPOCHS, MINIBATCH = 128, 4, 512
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def with_numpy_wrappers(step, space, size):
    """The work of the five wrappers on whole batches, for a library that lacks some of them."""
    observation_moments, return_moments = None, RunningMeanStd()
    discounted, totals, finished = np.zeros(size), np.zeros(size), []

    def wrapped(actions):
        nonlocal observation_moments
        observations, rewards, dones = step(np.clip(actions, space.low, space.high))
        totals[:] += rewards
        finished.extend(totals[dones])
        discounted[:] = GAMMA * discounted + rewards
        return_moments.update(discounted)
        totals[dones] = discounted[dones] = 0
        observation_moments = observation_moments or RunningMeanStd(shape=observations.shape[1:])
        observation_moments.update(observations)
        observations = (observations - observation_moments.mean) / np.sqrt(observation_moments.var + 1e-8)
        return observations.clip(-10, 10), (rewards / np.sqrt(return_moments.var + 1e-8)).clip(-10, 10), dones

    return wrapped


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Trainer:
    """`step` takes a batch of actions, and returns observations, rewards and whether each episode has ended."""

    def __init__(self, step, space, size):
        torch.manual_seed(0)
        torch.set_num_threads(1)
        self.step = step
        self.states, *_ = self.act(torch.zeros(size, *space.shape))
        self.actor, self.critic = network(self.states.shape[1], space.shape[0]), network(self.states.shape[1], 1)
        self.log_deviation = nn.Parameter(torch.zeros(space.shape))
        self.optimizer = torch.optim.Adam([*self.actor.parameters(), *self.critic.parameters(), self.log_deviation])

    def act(self, actions):
        return [torch.tensor(part, dtype=torch.float32) for part in self.step(actions.numpy())]

    def policy(self, states):
        return Normal(self.actor(states), self.log_deviation.exp(), validate_args=False)

    @torch.no_grad()
    def collect(self):
        rows = []
        for _ in range(HORIZON):
            states, actions = self.states, self.policy(self.states).sample()
            self.states, rewards, dones = self.act(actions)
            rows.append((states, actions, rewards, 1 - dones))
        states, actions, rewards, goes_on = map(torch.stack, zip(*rows, strict=True))
        values = self.critic(torch.cat([states, self.states[None]]))[..., 0]
        advantages = rewards + GAMMA * goes_on * values[1:] - values[:-1]
        for t in reversed(range(HORIZON - 1)):
            advantages[t] += GAMMA * LAMBDA * goes_on[t] * advantages[t + 1]
        log_probs = self.policy(states).log_prob(actions).sum(-1)
        return [part.flatten(0, 1) for part in (states, actions, log_probs, advantages, values[:-1] + advantages)]

    def update(self):
        """One rollout, and the learning from it."""
        batch = self.collect()
        for _ in range(EPOCHS):
            for chosen in torch.randperm(len(batch[0])).split(MINIBATCH):
                states, actions, log_probs, advantages, targets = (part[chosen] for part in batch)
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
                ratios = (self.policy(states).log_prob(actions).sum(-1) - log_probs).exp()
                gain = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
                self.optimizer.zero_grad()
                (nn.functional.mse_loss(self.critic(states)[:, 0], targets) - gain).backward()
                self.optimizer.step()
