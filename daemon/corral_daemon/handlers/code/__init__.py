"""Code mode: `exec` and `wait`, which run the model's JavaScript against the other tools.

tools                 the two tools
script, transcript    one running script with its calls, and what it has shown
catalog, typescript   the other tools as a script sees them
hosts, protocol       the sandboxed processes that run scripts, and what they and the daemon say
host/                 the program of those processes
"""
