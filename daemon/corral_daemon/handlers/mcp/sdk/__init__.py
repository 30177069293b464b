"""Everything that needs the MCP SDK. The rest of the daemon sees plain maps and Refusals."""
