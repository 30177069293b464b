"""Tools from MCP servers.

config            a server's table, and the program or URL that it names
servers, server   a session's servers, and the life of one
program           a server's program, in a sandbox of its own
listing, tools    what a server offers, and the model's tools for that
questions         a server's questions to the user
results           a server's answer -> what the model reads
sdk/              the only code that imports the MCP SDK, which is slow to load
"""
