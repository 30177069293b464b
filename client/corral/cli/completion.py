"""`corral completion`: a script for a shell, made from the parser."""

from argparse import Namespace

import shtab


def main(options: Namespace) -> int:
    print(shtab.complete(options.parser, options.shell))
    return 0
