"""Resolves profiles and grants against this host's files."""
