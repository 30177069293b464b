"""Runs the benchmarks, prints their tables and writes them as JSON beside a chart."""

import argparse
import json
import os
import platform
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.table import Table

import authority
import brokered
import cancelling
import chart
import code_mode
import committing
import latency
import load
import network
import output
import patch
import programs
import remote
import startup
import streaming
import terminal
import tools
import turn
import undo
from measure import Figure, Timing, prepared

SUITES = {
    module.__name__: module.measure
    for module in (
        latency,
        programs,
        turn,
        network,
        startup,
        load,
        output,
        streaming,
        cancelling,
        terminal,
        brokered,
        tools,
        authority,
        code_mode,
        patch,
        committing,
        undo,
        remote,
    )
}


def _print(timings: dict[str, Timing], figures: list[Figure]) -> None:
    times = Table("Timed", "Samples", "p50 ms", "p99 ms", box=None)
    for name, timing in timings.items():
        milliseconds = (f"{seconds * 1000:.3f}" for seconds in (timing.p50, timing.p99))
        times.add_row(name, str(len(timing.samples)), *milliseconds)
    ratios = Table("Figure", "Measured", "Target", "", box=None)
    for figure in figures:
        bounds = (("≤", figure.at_most), ("≥", figure.at_least))
        target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
        verdict = "" if figure.holds else "MISSED"
        ratios.add_row(figure.name, f"{figure.value:.2f} {figure.unit}", target, verdict)
    Console(width=120).print(times, "", ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rounds")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    options = parser.parse_args()
    if unknown := set(options.suites).difference(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}")
    report = options.json.absolute()

    with prepared(options.scale) as bench:
        figures = [figure for name in options.suites or SUITES for figure in SUITES[name](bench)]
    _print(bench.timings, figures)

    machine = {"kernel": platform.release(), "cores": os.cpu_count(), "uid": os.geteuid()}
    timings = {
        name: {"samples": len(timing.samples), "p50": timing.p50, "p99": timing.p99}
        for name, timing in bench.timings.items()
    }
    results = {"machine": machine, "timings": timings, "figures": list(map(asdict, figures))}
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text(json.dumps(results, indent=2) + "\n")
    if latency.CORRAL in timings:
        drawn = {name: bench.timings[name].p50 for name in latency.COMPARED if name in timings}
        report.with_suffix(".svg").write_text(chart.draw(drawn, latency.BASELINE, latency.CORRAL))


if __name__ == "__main__":
    main()
