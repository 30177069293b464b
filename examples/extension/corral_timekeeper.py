"""Gives the model a clock, and logs the calls that were slow.

Install it into the daemon's Python with `pip install ./examples/extension`, and add to config.toml:

    [extensions.timekeeper]
    timezone = "Europe/Lisbon"        # Default: the host's
    slow_log = "~/slow-calls.jsonl"   # Default: no log
    slow_seconds = 10
"""

import json
import os
from dataclasses import asdict
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from corral.extension import CallFinished, Extension, tool


class Options(msgspec.Struct, forbid_unknown_fields=True):
    timezone: str | None = None
    slow_log: str | None = None
    slow_seconds: float = 10


def setup(section: dict[str, Any]) -> Extension:
    options = msgspec.convert(section, Options)
    home_zone = ZoneInfo(options.timezone) if options.timezone else None

    @tool(namespace="clock", parallel=True)
    def now(timezone: str | None = None) -> dict[str, str]:
        """Tells the date and the time.

        Args:
            timezone: An IANA name such as Asia/Tokyo. Default: the user's.
        """
        moment = datetime.now().astimezone(ZoneInfo(timezone) if timezone else home_zone)
        return {"time": moment.isoformat(timespec="seconds"), "weekday": f"{moment:%A}"}

    def log_if_slow(call: CallFinished) -> None:
        if options.slow_log and call.seconds >= options.slow_seconds:
            with open(os.path.expanduser(options.slow_log), "a") as log:
                print(json.dumps(asdict(call), default=str), file=log)

    return Extension(tools=[now], on_finish=log_if_slow)
