"""Measures what commands use, and holds them to their limits with cgroups where it can."""
