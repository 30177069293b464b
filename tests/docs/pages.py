"""The manual's pages, and the examples in them."""

import re
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]
PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted(CHECKOUT.glob("docs/*/*.md"))]
TUTORIAL = CHECKOUT / "docs/guide/tutorial.md"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


class Example(NamedTuple):
    name: str  # Such as "guide/sdk python 2", for that page's second block of Python.
    text: str


def examples(*languages):
    """Those that stand alone. The tutorial's depend on each other, and have their own test."""
    found = []
    for page in PAGES:
        if page == TUTORIAL:
            continue
        title = name_of(page)
        blocks = FENCED.findall(page.read_text())
        for language in languages:
            texts = [text for marked, text in blocks if marked == language]
            found += [Example(f"{title} {language} {n}", t) for n, t in enumerate(texts, 1)]
    return found


def name_of(page):
    return str(page.relative_to(CHECKOUT).with_suffix("")).removeprefix("docs/")


def exchanges(transcript):
    """Each command of a `console` block, with the output that is shown for it."""
    return [part.partition("\n")[::2] for part in f"\n{transcript}".split("\n$ ")[1:]]
