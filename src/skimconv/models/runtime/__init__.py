"""Runs a graph: a flat list of steps on buffers that are planned once."""
