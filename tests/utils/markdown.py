"""Reads headings, code blocks and tables from the project's Markdown pages."""

import re
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
DOCS_DIRECTORY = PROJECT_ROOT / "docs"
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_prose(path):
    """Return the page without its code blocks."""
    return CODE_BLOCK_PATTERN.sub("", path.read_text())


def read_python_blocks(path):
    blocks = CODE_BLOCK_PATTERN.findall(path.read_text())
    return [code for language, code in blocks if language == "python"]


def read_table_rows(path, first_header):
    """Return the cells of each body row in the tables whose first column is `first_header`."""
    rows = []
    for table in re.findall(r"(?:^\|.*\n)+", read_prose(path), re.MULTILINE):
        header, _, *body = [_split_cells(line) for line in table.splitlines()]
        if header[0] == first_header:
            rows += body
    assert rows, f"{path.name} has no table with the header {first_header!r}"
    return rows


def find_code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def _split_cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]
