"""The manual's pages, and the code blocks in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)(?: needs=(\w+))?\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    needs: str
    code: str


def blocks(page):
    return [Block(*parts) for parts in _BLOCK.findall(page.read_text())]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def python_in(name, containing=""):
    """The Python blocks of docs/NAME.md, for tests that check more than that they run."""
    found = blocks(ROOT / "docs" / f"{name}.md")
    return [block.code for block in found if block.language == "python" and containing in block.code]
