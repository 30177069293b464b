"""The Corral daemon. Each package imports only those after it:

server, handlers, tools, orchestrator, process, sandbox, base.
"""
