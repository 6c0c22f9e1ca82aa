"""Checking a run, and starting and supervising its processes."""
