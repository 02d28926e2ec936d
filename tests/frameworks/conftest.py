from tests.systems import preload

# This process runs JAX, so it must not fork. The fork server saves each worker from importing torch.
preload("spacecodec.sb3", "tests.envs")
