"""The user's commands that run before and after tool calls."""
