"""`python -m buffer.status`: reads a run's state from Redis or its folder, and says what limits it."""
