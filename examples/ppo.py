"""Trains PPO on a Dict of an image and a state, saves it, and has a second process evaluate and film it.

python examples/ppo.py [FOLDER] does it all, and python examples/ppo.py FOLDER --evaluate the second part.
Needs torch and av.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import spacecodec
from spacecodec import wrappers
from spacecodec.evaluation import evaluate
from spacecodec.vector import AsyncVectorEnv

NUM_ENVS, HORIZON, EPOCHS, MINIBATCH = 16, 32, 4, 128
GAMMA, LAMBDA, CLIP = 0.95, 0.9, 0.2
SIDE, SOLVED = 6, -4.0


class Fetch(gym.Env):
    """Walk to the goal, at a cost of 1 a step. Only the image shows the goal, and only the state where you are."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}
    render_mode = "rgb_array"
    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8), state=gym.spaces.Box(0, 100 * SIDE, (2,))
    )
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = np.transpose(np.divmod(self.np_random.choice(SIDE**2, 2, replace=False), SIDE))
        return self.observe(), {}

    def step(self, action):
        self.place = (self.place + [(0, 1), (1, 0), (0, -1), (-1, 0)][action]).clip(0, SIDE - 1)
        has_arrived = (self.place == self.goal).all()
        return self.observe(), has_arrived - 1.0, has_arrived, False, {}

    def observe(self):
        image = np.zeros((SIDE, SIDE, 1), np.uint8)
        image[tuple(self.goal)] = 255
        return {"image": image, "state": 100 * self.place}

    def render(self):
        frame = np.zeros((SIDE, SIDE, 3), np.uint8)
        frame[(*self.goal, 1)] = frame[(*self.place, 0)] = 255
        return frame.repeat(32, 0).repeat(32, 1)


def make_envs(num_envs, **options):
    """With just the wrappers that change what the policy sees."""
    envs = AsyncVectorEnv([lambda: gym.wrappers.TimeLimit(Fetch(), 20)] * num_envs, num_workers="auto", **options)
    return wrappers.FrameStackObservation(wrappers.NormalizeObservation(envs), 2, keys=["image"], axis=-1)


class Network(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.eye = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(4 * SIDE**2, 30))
        self.head = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, outputs))

    def forward(self, observations):
        seen = self.eye(torch.as_tensor(observations["image"]).permute(0, 3, 1, 2) / 64)
        return self.head(torch.cat([seen, torch.as_tensor(observations["state"])], 1))


@torch.no_grad()
def collect(envs, observations, rollout, actor, critic):
    space, rows = envs.single_observation_space, []
    for t in range(HORIZON):
        spacecodec.write_batch(space, observations, rollout, t)
        policy, values = Categorical(logits=actor(observations)), critic(observations)[:, 0]
        actions = policy.sample()
        observations, rewards, terminations, truncations, infos = envs.step(actions.numpy())
        next_values = critic(observations)[:, 0]
        if truncations.any():  # `observations` starts the next episodes
            next_values[truncations] = critic(spacecodec.stack(space, infos["final_obs"][truncations]))[:, 0]
        errors = torch.from_numpy(rewards).float() + GAMMA * next_values * torch.from_numpy(~terminations) - values
        rows.append((actions, policy.log_prob(actions), values, errors, torch.from_numpy(terminations | truncations)))
    actions, log_probs, values, advantages, dones = map(torch.stack, zip(*rows, strict=True))
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += GAMMA * LAMBDA * advantages[t + 1] * ~dones[t]
    return observations, (actions, log_probs, advantages, values + advantages)


def learn(space, rollout, batch, actor, critic, optimizer):
    for _ in range(EPOCHS):
        for numbers in torch.randperm(HORIZON * NUM_ENVS).split(MINIBATCH):
            chosen = np.divmod(numbers.numpy(), NUM_ENVS)
            observations = spacecodec.read(space, rollout, chosen)
            actions, log_probs, advantages, targets = (part[chosen] for part in batch)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            policy = Categorical(logits=actor(observations))
            ratios = (policy.log_prob(actions) - log_probs).exp()
            gain = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
            loss = nn.functional.mse_loss(critic(observations)[:, 0], targets) - gain - 0.01 * policy.entropy().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def train(folder):
    recorded = wrappers.RecordEpisodeStatistics(make_envs(NUM_ENVS, autoreset_mode="SameStep"))
    with wrappers.NormalizeReward(recorded, gamma=GAMMA) as envs:
        space, returns = envs.single_observation_space, envs.get_wrapper_attr("return_queue")
        actor, critic, rollout = Network(4), Network(1), spacecodec.allocate(space, (HORIZON, NUM_ENVS))
        optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 2e-3)
        observations = envs.reset(seed=0)[0]
        for update in range(1, 301):
            observations, batch = collect(envs, observations, rollout, actor, critic)
            learn(space, rollout, batch, actor, critic, optimizer)
            if len(returns) == 100 and np.mean(returns) >= SOLVED:
                print(f"Solved after {update * NUM_ENVS * HORIZON:,} steps.", flush=True)
                return torch.save({"actor": actor.state_dict(), "envs": envs.state_dict()}, folder / "checkpoint.pt")
    raise SystemExit(f"Not solved: the last 100 episodes averaged {np.mean(returns):.1f}.")


@torch.no_grad()
def evaluate_and_film(folder):
    checkpoint, actor = torch.load(folder / "checkpoint.pt", weights_only=True), Network(4)
    actor.load_state_dict(checkpoint["actor"])
    with wrappers.RecordVideo(make_envs(4), folder, episode_trigger=lambda episode: episode == 0) as envs:
        envs.load_state_dict(checkpoint["envs"])
        played = evaluate(envs, lambda observations: actor(observations).argmax(1).numpy(), 100, seed=1000)
    print(f"Mean return {played.returns.mean():.2f}. The video in {folder} has {played.lengths[0]} steps.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--evaluate", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    folder = args.folder or Path(tempfile.mkdtemp())
    if args.evaluate:
        evaluate_and_film(folder)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        train(folder)
        subprocess.run([sys.executable, __file__, folder, "--evaluate"], check=True)
