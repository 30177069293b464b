"""Menus, calls and results, in the shapes that each model API takes."""
