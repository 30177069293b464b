"""A session's assembly, its steps and its child agents."""
