"""Tables as plain text."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType


def plain_text(shown: RenderableType) -> str:
    """With rules in ASCII, which a redirected `print` can encode on Windows too."""
    from rich.console import Console

    text = io.StringIO()
    Console(file=text, width=240, force_jupyter=False, color_system=None).print(shown)
    lines = text.getvalue().replace("\N{BOX DRAWINGS LIGHT HORIZONTAL}", "-").splitlines()
    return "\n".join(line.rstrip() for line in lines if line.strip())
