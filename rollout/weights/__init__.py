"""Published weights: how they are checked, and how they reach an engine on another host."""
