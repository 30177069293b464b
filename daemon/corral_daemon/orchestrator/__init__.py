"""Decides whether and how a command runs."""
