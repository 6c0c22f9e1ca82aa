"""`python -m buffer.status`: reads a run's state from Redis, and says what limits it."""
