"""Reads a `forward` into FX graphs, without running it. See reader.py."""
