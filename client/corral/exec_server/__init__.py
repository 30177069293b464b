"""`corral exec-server`: Codex's own tools, run in a session of the daemon."""
