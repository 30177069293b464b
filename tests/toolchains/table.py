"""The manual's table of toolchains by tier."""

import re
from pathlib import Path

from toolchains.projects import PROJECTS

PAGE = Path(__file__).parents[2] / "docs/reference/toolchains.md"
TIERS = ("namespaces", "brokered")
_COLUMNS = ("Toolchain", "Version", "Flag", "Commands", *TIERS)
_TABLE = re.compile(r"^\| Toolchain \|.*\n(?:\|.*\n)*", re.M)


def record(name, cells):
    """Changes these cells of a project's row, by column. The others keep their last result."""
    text = PAGE.read_text()
    rows = (line[2:-2].split(" | ") for line in _TABLE.search(text)[0].splitlines()[2:])
    known = {row[0]: dict(zip(_COLUMNS, row, strict=True)) for row in rows}
    lines = [_line(_COLUMNS), "|---" * len(_COLUMNS) + "|\n"]
    for each, project in PROJECTS.items():
        row = {"Version": "unknown", **dict.fromkeys(TIERS, "not run")}
        row |= known.get(project.title, {})
        row |= cells if each == name else {}
        row["Toolchain"], row["Flag"] = project.title, f"`{project.flag}`"
        row["Commands"] = ", ".join(f"`{command}`" for command in project.commands)
        lines.append(_line(row[column] for column in _COLUMNS))
    PAGE.write_text(_TABLE.sub(lambda _: "".join(lines), text))


def _line(cells):
    return f"| {' | '.join(cells)} |\n"
