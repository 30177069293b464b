"""`corral mcp`: a session of the daemon, offered to an MCP client."""
