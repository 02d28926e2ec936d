"""What the operating system provides: memory, waking, the liveness of processes, and cores."""
