"""What counts as a secret, and what commands get in its place."""
