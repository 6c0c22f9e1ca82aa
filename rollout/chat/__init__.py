"""Messages and tokens: chat templates, tool calls, and the record of one trajectory."""
