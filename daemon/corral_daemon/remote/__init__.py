"""The executor for another host, reached through a program that carries stdio.

The near side is the session's daemon. The far side is `corral serve --stdio`, and is not trusted.

wire        frames, on a pair of descriptors
forms       what each method of the interface looks like in a frame
checks      what the near side demands of a value besides its type
carrier     the `via` program, the greeting, and why either failed
link        the near side's calls in flight
executor    the near side's runtime, executors and files
process     the near side's copy of a command
server      the far side
admission   the far host's own requirements
stdio       how `corral serve --stdio` begins
"""
