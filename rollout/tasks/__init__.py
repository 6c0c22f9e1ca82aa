"""The user's task: finding its code, calling it, and playing it as an `Environment`."""
