"""Works out what the sandbox denied to a command."""
