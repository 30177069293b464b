"""`corral login` and `corral logout`."""

import os
import threading
import webbrowser
from argparse import Namespace

from .._display import printable
from ..blocking import connect
from ..results import Elicitation


def log_in(options: Namespace) -> int:
    def visit(request: Elicitation) -> bool:
        assert request.url
        print(f"{printable(request.message)} Open this page:\n{printable(request.url)}", flush=True)
        if (
            os.environ.get("BROWSER")
            or os.environ.get("DISPLAY")
            or os.environ.get("WAYLAND_DISPLAY")
        ):
            # Some browsers return only when they are closed.
            threading.Thread(target=webbrowser.open, args=[request.url], daemon=True).start()
        return True

    with connect() as client, client.session(environments=[], on_elicitation=visit) as session:
        session.login(options.server)
    print("Logged in.")
    return 0


def log_out(options: Namespace) -> int:
    with connect() as client, client.session(environments=[]) as session:
        session.logout(options.server)
    print("Logged out.")
    return 0
