"""What a model can call: a user's typed functions, MCP servers, and the built-in tools of a sandbox."""
