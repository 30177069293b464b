"""Profiles, and the cells that enforce them."""
