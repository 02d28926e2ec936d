"""What `AsyncVectorEnv`, the wrappers and the adapters are built from. None of it is public."""
