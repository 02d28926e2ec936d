"""A vector environment for PettingZoo's parallel environments. Needs the extra `pettingzoo`."""

from spacecodec._extras import needing

with needing("pettingzoo", __name__):
    from spacecodec.pettingzoo._agents_as_envs import AgentsAsEnvs
    from spacecodec.pettingzoo._parallel_env import ParallelVectorEnv

__all__ = ["AgentsAsEnvs", "ParallelVectorEnv"]
