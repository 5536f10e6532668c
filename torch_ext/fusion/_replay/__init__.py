"""Replays a module's forward and backward as CUDA graphs. replayer.py is the way in."""
