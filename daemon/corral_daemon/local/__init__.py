"""The executor for this host: processes, terminals, the sandbox, the proxy and the workspace."""
