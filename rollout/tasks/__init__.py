"""The user's task: loading it, and playing and scoring a group of its episodes.

`boundary.py` has all that the worker sees of this folder. `play.py` plays a group, and `processes/` has it do so in
a process apart from the worker. `adapters/` has a file for each form of task.
"""
