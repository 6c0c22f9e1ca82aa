"""Publishing each version of the weights for the engines. Start with publisher.py."""
