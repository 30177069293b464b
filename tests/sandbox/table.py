"""The table of guarantee by host in docs/reference/hosts.md, which is what the tests expect."""

from pathlib import Path

_TEXT = (Path(__file__).parents[2] / "docs/reference/hosts.md").read_text()
_SECTION = _TEXT.partition("## Guarantees by host")[2].partition("\n## ")[0]
_HEAD, _, *_ROWS = (
    [cell.strip(" *") for cell in line.strip("|").split("|")]
    for line in _SECTION.splitlines()
    if line.startswith("|")
)
COLUMNS = _HEAD[1:]
TABLE = {row: dict(zip(COLUMNS, cells, strict=True)) for row, *cells in _ROWS}
NO_SURVIVORS = "No process outlives a cancel or the daemon"
NOTHING_PLANTED = "No settings, git config or hooks are left for the host to run"
STAND_INS = "`.env` files read with stand-ins for their secrets"
AT_ANY_DEPTH = NOTHING_PLANTED, STAND_INS


def column_of(name, abi):
    tier = "Brokered" if name.startswith("brokered") else "Namespaces"
    column = f"{tier}, ABI {'9 and up' if abi >= 9 else '2 to 8'}"
    return f"{column}, no notification" if name == "no-notification" else column


def promised(row, host):
    return {"yes": True, "no": False}[TABLE[row][column_of(host.name, host.abi)]]
