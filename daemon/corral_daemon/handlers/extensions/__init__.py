"""Tools and listeners from the Python packages that config.toml enables."""
