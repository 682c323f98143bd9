"""The documentation's examples run, its links lead somewhere, and its reference is current."""

import inspect
import itertools
import operator
import re
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from torch import nn

import skimconv as sc

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
API = ROOT / "docs" / "api.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
LINKING = [*PAGES, *sorted((ROOT / "benchmarks").glob("*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples(page):
    """Each Python block, moved down to its place on the page so that tracebacks point there."""
    return [
        "\n" * (token.map[0] + 1) + token.content
        for token in tokens(page)
        if token.type == "fence" and token.info.split()[:1] == ["python"]
    ]


def links(page):
    """Each local link as a file and an anchor, which may be empty."""
    inline = [child for token in tokens(page) for child in token.children or []]
    targets = [token.attrGet("href") or token.attrGet("src") for token in inline]
    local = [each.partition("#") for each in targets if each and not re.match(r"\w+:", each)]
    return {((page.parent / (file or page.name)).resolve(), anchor) for file, _, anchor in local}


def linked_files(page):
    return {file for file, _ in links(page)}


def anchors(page):
    pairs = itertools.pairwise(tokens(page))
    headings = [text.content for token, text in pairs if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def reference_entries():
    """The signature of each name in a first column. A bare name shares the one before it."""
    entries = {}
    for cell in re.findall(r"^\| (`sc\..*?) \|", API.read_text(encoding="utf-8"), re.MULTILINE):
        signature = ""
        for name, own in re.findall(r"`sc\.([\w.]+)(.*?)`", cell):
            entries[name] = signature = own or signature
    return entries


def signature_of(name):
    """As the reference writes it. A `PrunedWeight` is made only by its class methods."""
    member = operator.attrgetter(name)(sc)
    if not callable(member) or member is sc.PrunedWeight:
        return ""
    parameters = inspect.signature(member).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def public_names():
    """With the methods of the classes that are not layers, but not those of every module."""
    methods = [
        f"{name}.{method}"
        for name in sc.__all__
        if inspect.isclass(member := getattr(sc, name))
        for method, _ in inspect.getmembers(member, inspect.isroutine)
        if not method.startswith("_")
        if not (issubclass(member, nn.Module) and hasattr(nn.Module, method))
    ]
    return [*sc.__all__, *methods, *(f"nn.{name}" for name in sc.nn.__all__)]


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


@pytest.mark.parametrize("page", LINKING, ids=page_name)
def test_links_lead_to_files(page):
    assert [path for path in linked_files(page) if not path.exists()] == []


@pytest.mark.parametrize("page", LINKING, ids=page_name)
def test_links_lead_to_headings(page):
    assert [(file, name) for file, name in links(page) if name and name not in anchors(file)] == []


@pytest.mark.skipif(
    "bias" not in inspect.signature(torch.nn.InstanceNorm1d).parameters,
    reason="the reference has the arguments that InstanceNorm inherits from a newer PyTorch",
)
def test_the_reference_has_every_public_name_with_its_signature_and_no_other():
    assert reference_entries() == {name: signature_of(name) for name in public_names()}


def test_the_reference_has_every_environment_variable_and_no_other():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    listed = re.findall(r"^\| `(SKIMCONV_\w+)`", API.read_text(encoding="utf-8"), re.MULTILINE)
    assert set(listed) == set(re.findall(r'"(SKIMCONV_\w+)"', sources))


def test_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} - linked_files(README) == set()
