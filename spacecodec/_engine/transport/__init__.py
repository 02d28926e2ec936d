"""The ways in which requests and results cross: shared memory, and messages."""
