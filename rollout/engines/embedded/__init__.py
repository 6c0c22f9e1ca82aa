"""An engine inside the worker, on a Hugging Face model."""
