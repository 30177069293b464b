"""Protection by name, at any depth: of what the host runs, of `.env` files, and by patterns.

A mount can protect only a path that exists, and walking the tree for each command is too slow. So
`tree` walks once and then follows inotify. `service` adds what it has found to each profile, and
`guard` decides when to look and which commands may have made a change. `planted` judges that, and
takes it back with the help of `entries` and `store`. `env_files` tells whose a `.env` file is.
"""
