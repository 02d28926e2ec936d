"""Trains one policy for all the agents of simple_spread, with Stable-Baselines3. Needs that, and mpe2."""

import numpy as np
import torch
from mpe2 import simple_spread_v4
from stable_baselines3 import PPO

from spacecodec.pettingzoo import AgentsAsEnvs, ParallelVectorEnv
from spacecodec.sb3 import as_vec_env
from spacecodec.wrappers import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

NUM_ENVS, STEPS, GAMMA = 16, 150_000, 0.9
WINDOW = 960  # of the agents' episodes, to average over

if __name__ == "__main__":
    games = ParallelVectorEnv([simple_spread_v4.parallel_env] * NUM_ENVS, autoreset_mode="SameStep", num_workers="auto")
    recorded = RecordEpisodeStatistics(AgentsAsEnvs(games), buffer_length=STEPS)  # a row for each agent
    with NormalizeReward(NormalizeObservation(recorded), gamma=GAMMA) as envs:
        torch.set_num_threads(1)
        options: dict = {"n_steps": 50, "batch_size": 400, "n_epochs": 6, "learning_rate": 1e-3, "gamma": GAMMA}
        PPO("MlpPolicy", as_vec_env(envs), seed=0, **options).learn(STEPS)
    returns = list(recorded.return_queue)
    first, last = np.mean(returns[:WINDOW]), np.mean(returns[-WINDOW:])
    if last < first + 2:
        raise SystemExit(f"An agent's return went from {first:.1f} only to {last:.1f}.")
    print(f"An agent's return rose from {first:.1f} to {last:.1f} in {STEPS:,} steps.")
