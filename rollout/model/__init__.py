"""Running Hugging Face models, as both the embedded engine and the trainer do."""
