"""A batch as trees of shared prefixes, and the attention and logprobs over one."""
