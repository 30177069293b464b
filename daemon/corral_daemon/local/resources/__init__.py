"""A profile's limits on memory, processes, CPU time and /tmp. process/watchdog.py polices them."""
