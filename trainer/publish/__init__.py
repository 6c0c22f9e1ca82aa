"""Publishing each version of the weights for the engines."""
