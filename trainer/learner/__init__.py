"""From packed samples to an update of the weights, on one rank and on all of them."""
