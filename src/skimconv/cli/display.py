"""Terminal output that the commands share."""

from collections.abc import Mapping

from rich.table import Table


def fact_table(facts: Mapping[str, str]) -> Table:
    """Labels beside their values."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in facts.items():
        table.add_row(label, value)
    return table
