"""Tools from MCP servers. Only the `sdk` package imports the SDK, which is slow to load."""
