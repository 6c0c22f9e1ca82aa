"""The built-in tasks. They use nothing that a user's task could not."""
