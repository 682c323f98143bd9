"""The documentation's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples(page):
    """Each Python block, moved down to its place on the page so that tracebacks point there."""
    return [
        "\n" * (token.map[0] + 1) + token.content
        for token in tokens(page)
        if token.type == "fence" and token.info.split()[:1] == ["python"]
    ]


def linked_files(page):
    inline = [child for token in tokens(page) for child in token.children or []]
    targets = [token.attrGet("href") or token.attrGet("src") for token in inline]
    local = [target for target in targets if target and not re.match(r"#|\w+:", target)]
    return {(page.parent / target.partition("#")[0]).resolve() for target in local}


def page_name(page):
    return page.relative_to(ROOT).as_posix()


# The README is always listed, so that finding no example at all is a failure.
@pytest.mark.parametrize("page", [p for p in PAGES if p == README or examples(p)], ids=page_name)
def test_examples_run(page, tmp_path, monkeypatch):
    blocks = examples(page)
    assert blocks
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_to_files(page):
    assert [path for path in linked_files(page) if not path.exists()] == []


def test_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} - linked_files(README) == set()
