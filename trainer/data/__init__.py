"""Prompts: reading their files, and the order in which they are issued."""
