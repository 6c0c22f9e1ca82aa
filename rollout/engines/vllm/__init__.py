"""vLLM as an engine: the worker's client, and the code that we add to the server."""
