"""The model in training: its precision, sharding, adapter, tokenizer and memory."""
