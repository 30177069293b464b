"""The manual's pages, and the examples in them."""

import re
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]
PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted(CHECKOUT.glob("docs/*/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


class Example(NamedTuple):
    name: str  # The page, the language, and its place among that page's in that language.
    text: str


def examples(*languages):
    found = []
    for page in PAGES:
        blocks = FENCED.findall(page.read_text())
        for language in languages:
            texts = [text for marked, text in blocks if marked == language]
            found += [Example(f"{page.stem} {language} {n}", t) for n, t in enumerate(texts, 1)]
    return found
