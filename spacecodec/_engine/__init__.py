"""The engine under every vector environment: it runs requests in any subset of environments."""
