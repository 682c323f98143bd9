"""The marked tables of a Markdown page, each line of which knows the machine that it is from."""

from __future__ import annotations

import re
import string
from collections.abc import Callable, Sequence

from benchmarks.report import Line, markdown_table

# From the words of a table's first marker and its present lines, to its new Markdown or None.
Writer = Callable[[list[str], list[Line]], str | None]

_MARKED = re.compile(
    r"(?P<start><!-- results: (?P<words>[\w -]+) -->\n)"
    r"(?P<table>(\|.*\n|Measured .*\n|\n)*)(?P<end><!-- end of results -->)"
)
_CAPTION = re.compile(r"^Measured (?:\((\w)\) )?on (.*)\.$", re.MULTILINE)


def rewrite(page: str, write: Writer) -> str:
    if not 0 < len(_MARKED.findall(page)) == page.count("<!-- results"):
        raise ValueError(
            "a page must have tables, each alone between `<!-- results: ... -->` "
            "and `<!-- end of results -->`"
        )

    def rewritten(marked: re.Match[str]) -> str:
        table = write(marked["words"].split(), _parse(marked["table"]))
        return f"{marked['start']}{table}\n{marked['end']}" if table else marked[0]

    return _MARKED.sub(rewritten, page)


def captioned(headings: Sequence[str], lines: Sequence[Line]) -> str:
    """A table and the machine of its lines. Several machines get a column of letters."""
    machines = dict.fromkeys(line["Machine"] for line in lines)
    if len(machines) > 1:
        letters = dict(zip(machines, string.ascii_uppercase, strict=False))
        lettered = [line | {"Machine": letters[line["Machine"]]} for line in lines]
        table = markdown_table([*headings, "Machine"], lettered)
        captions = [f"Measured ({letter}) on {machine}." for machine, letter in letters.items()]
    else:
        table = markdown_table(headings, lines)
        captions = [f"Measured on {machine}." for machine in machines]
    return "\n\n".join([table, *captions])


def _parse(markdown: str) -> list[Line]:
    machines = dict(_CAPTION.findall(markdown))
    texts = [text for text in markdown.splitlines() if text.startswith("|")]
    cells = [[cell.strip() for cell in text.strip("|").split("|")] for text in texts]
    lines = [dict(zip(cells[0], line, strict=True)) for line in cells[2:]]
    if any(line.get("Machine", "") not in machines for line in lines):
        raise ValueError("a table of results must name its machines below it: `Measured on X.`")
    return [line | {"Machine": machines[line.get("Machine", "")]} for line in lines]
