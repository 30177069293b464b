"""Profiles, grants, rules and requirements: data, and decisions that need no I/O."""
