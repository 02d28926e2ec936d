import multiprocessing

# This process runs JAX, so it must not fork. The fork server saves each worker from importing torch.
multiprocessing.set_forkserver_preload(["spacecodec.sb3", "tests.envs"])
