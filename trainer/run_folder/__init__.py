"""The run folder. Other code reads and writes it through this package.

`layout` names what the folder holds, and `folder` gives one trainer at a time the right to write there. `start`
decides whether a run is new, resumed or a branch, and `writer` is what a trainer then writes through. Each of the
other modules writes and reads one kind of file.
"""
