"""From a batch to an update, on one rank and on all of them."""
