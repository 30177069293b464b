"""What Corral keeps or guards for a workspace."""
