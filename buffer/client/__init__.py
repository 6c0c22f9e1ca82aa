"""The trainer's and the workers' sides of Redis. What must be atomic is in the scripts under lua/."""
