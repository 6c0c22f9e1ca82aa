"""The processes that torchrun starts, and tensors that are sharded over them."""
