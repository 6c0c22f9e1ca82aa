"""A model's files in Hugging Face's layout: reading the original's, and writing trained weights like them."""
