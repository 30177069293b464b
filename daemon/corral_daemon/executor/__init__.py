"""The interface for a place where work runs."""
