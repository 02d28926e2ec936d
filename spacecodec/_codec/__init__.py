"""Nodes, layouts, buffers and flattening."""
