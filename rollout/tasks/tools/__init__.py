"""The tools that a task can give the model: functions, a class's methods, an MCP server's tools, and a sandbox."""
