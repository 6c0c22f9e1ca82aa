"""The status command. It reads the state of a run from Redis or from its folder, and says what limits the run."""
