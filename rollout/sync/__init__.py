"""Keeps an engine on the newest weights, and checks what it computes with them."""
