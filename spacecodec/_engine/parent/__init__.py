"""What runs in the caller's process: the requests and their states, waiting, and supervision."""
