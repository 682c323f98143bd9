"""The signatures, operator schemas and flags of each release still hold."""

import argparse

import pytest

import skimconv as sc
from release import interface, records
from release.interface import breaks, keeps_flag, keeps_schema, keeps_signature


@pytest.fixture(params=records.RELEASES, scope="module")
def released(request):
    return records.Release(request.param).interface


def test_signatures(released):
    assert breaks(released["signatures"], interface.signatures(), keeps_signature) == []


def test_schemas(released):
    assert breaks(released["schemas"], interface.schemas(), keeps_schema) == []


def test_flags(released):
    assert breaks(released["flags"], interface.flags(), keeps_flag) == []
    assert interface.newly_required(released["flags"], interface.flags()) == []


def test_changes_to_the_package_are_noticed(released, monkeypatch):
    monkeypatch.setattr(sc, "global_pool", lambda x, reduce="max": None)
    monkeypatch.setattr(sc.Stream, "threshold", property(lambda self: 0.0))
    monkeypatch.delattr(sc.Blocks, "gather")
    found = breaks(released["signatures"], interface.signatures(), keeps_signature)
    names = {line.partition(":")[0].removeprefix("skimconv.") for line in found}
    assert names == {"global_pool", "Stream.threshold", "Blocks.gather"}


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("function(x, size=1, *, out=None, exact=False)", True),
        ("function(x, size=1, step=2, *, out=None)", True),
        ("function(x, size=1, *, exact, out=None)", False),
        ("function(x, step=2, size=1, *, out=None)", False),
        ("function(input, size=1, *, out=None)", False),
        ("function(x, /, size=1, *, out=None)", False),
        ("function(x, *, size=1, out=None)", False),
        ("function(x, size=2, *, out=None)", False),
        ("function(x, size=True, *, out=None)", False),
        ("function(x, size, *, out=None)", False),
        ("function(x, size=1)", False),
        ("function(*arguments, **named)", False),
        ("attribute", False),
    ],
)
def test_which_signatures_are_compatible(new, is_kept):
    assert keeps_signature("function(x, size=1, *, out=None)", new) == is_kept


def test_a_new_parameter_may_not_take_one_of_any_number_of_inputs():
    assert keeps_signature("method(*inputs)", "method(*inputs, exact=False)")
    assert not keeps_signature("method(*inputs)", "method(exact=False, *inputs)")


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("(Tensor x, int[] stride, bool exact=False) -> Tensor", True),
        ("(Tensor x, int[] stride, bool exact) -> Tensor", False),
        ("(Tensor x, int[] step) -> Tensor", False),
        ("(Tensor x, int stride) -> Tensor", False),
        ("(Tensor(a!) x, int[] stride) -> Tensor", False),
        ("(Tensor x, int[] stride) -> (Tensor, Tensor)", False),
    ],
)
def test_which_schemas_are_compatible(new, is_kept):
    assert keeps_schema("a::b(Tensor x, int[] stride) -> Tensor", f"a::b{new}") == is_kept


def flags_with(*spellings, **settings):
    parser = argparse.ArgumentParser()
    parser.add_argument(*spellings, **settings)
    return interface.flags(parser)


def test_which_flags_are_compatible():
    old = flags_with("--only", choices=["a", "b"])
    assert not breaks(old, flags_with("-o", "--only", choices=["a", "b", "c"]), keeps_flag)
    assert breaks(old, flags_with("--just", choices=["a", "b"]), keeps_flag)
    assert breaks(old, flags_with("--only", choices=["a"]), keeps_flag)
    assert breaks(old, flags_with("--only", choices=["a", "b"], default="a"), keeps_flag)
    assert not interface.newly_required(old, flags_with("--columns"))
    assert interface.newly_required(old, flags_with("--columns", required=True))
