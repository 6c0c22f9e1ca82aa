"""Each form that a user's task can take, presented to the episode loop as an `Environment`."""
