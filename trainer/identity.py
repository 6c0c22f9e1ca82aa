"""Keeps the import `trainer.identity.FORMAT` working."""

from trainer.storage.identity import FORMAT

__all__ = ["FORMAT"]
