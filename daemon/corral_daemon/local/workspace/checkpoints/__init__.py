"""Undo for whatever a call does to the workspace.

Old contents must be stored before a command can destroy them, and nobody knows beforehand what it
will touch. So the store holds a copy of the whole tree, and a watcher says which paths to look at
again. Each difference becomes a change in the history, owned by a call or else by the user.

`service` is the executor's face of it, `trackers` has the daemon's workspaces, and `tracker`
decides when to look at one. The other modules block, and run in threads.
"""
