"""What the model learns from a batch: the steps that annotate samples, and the loss. Start with steps.py."""
