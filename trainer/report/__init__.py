"""The report on a run, and the comparison of several: each is one page that loads no other file."""
