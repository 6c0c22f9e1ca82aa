"""Published weights: how they reach an engine's memory, and how they are read back from it."""
