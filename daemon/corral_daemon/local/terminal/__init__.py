"""Interactive processes: the emulated screen, and waiting for what a process writes."""
