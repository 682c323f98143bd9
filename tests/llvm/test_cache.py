"""The disk cache: whatever happens to it costs time and nothing else."""

import os

import pytest

from skimconv.jit import cache, compiler
from skimconv.jit.kernel import statistics
from skimconv.jit.target import host_target, use_target
from support.kernels import check_kernel, new_kernel


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SKIMCONV_CACHE_DIR", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


def compiles(amount=1):
    """Run a kernel as a new process would, and tell whether it had to be compiled."""
    before = statistics["compiled"]
    check_kernel(new_kernel(), amount)
    return statistics["compiled"] > before


def file_of(amount, folder):
    before = set(folder.glob("*"))
    assert compiles(amount)
    (path,) = set(folder.iterdir()) - before
    return path


def test_each_variant_is_compiled_once(folder):
    assert [compiles(amount) for amount in (1, 2, 1, 2)] == [True, True, False, False]
    assert len(list(folder.iterdir())) == 2


def test_another_cpu_or_compiler_does_not_share_code(monkeypatch):
    assert compiles()
    target = host_target()
    with use_target(target._replace(cpu=target.cpu._replace(features=""))):
        assert compiles() or not target.cpu.features
    monkeypatch.setattr(compiler, "version", lambda: "another")
    assert compiles()


def flip_bit(content, at):
    changed = bytearray(content)
    changed[at] ^= 4
    return changed


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: content[:32], id="only the checksum"),
        pytest.param(lambda content: content[:-1], id="truncated"),
        pytest.param(lambda content: content + b"\0", id="extended"),
        pytest.param(lambda content: bytes(len(content)), id="zeroed"),
        pytest.param(lambda content: flip_bit(content, 0), id="bit of the checksum"),
        pytest.param(lambda content: flip_bit(content, 120), id="bit of the code"),
    ],
)
def test_a_damaged_file_is_replaced(damage, folder):
    path = file_of(1, folder)
    path.write_bytes(damage(path.read_bytes()))
    assert compiles()
    assert not compiles()


def test_another_kernels_file_is_not_loaded(folder):
    file_of(1, folder).replace(file_of(2, folder))
    assert compiles(2)


def test_a_folder_in_place_of_a_file(folder):
    path = file_of(1, folder)
    path.unlink()
    path.mkdir()
    assert compiles()
    assert list(folder.iterdir()) == [path]


def test_a_folder_that_cannot_be_made(folder):
    folder.parent.write_text("a file")
    assert compiles()
    assert compiles()


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("read-only")

    assert compiles(1)
    with monkeypatch.context() as patch:  # permissions would not stop the superuser
        patch.setattr(os, "open", refuse)
        patch.setattr(os, "utime", refuse)
        found = [compiles(1), compiles(2), compiles(2)]
    assert found == [False, True, True]
    assert len(list(folder.iterdir())) == 1


def test_a_full_disk_leaves_no_partial_file(folder):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        compiled = compiles()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert compiled
    assert list(folder.iterdir()) == []


def test_the_least_recently_used_files_are_dropped(folder, monkeypatch):
    paths = [file_of(amount, folder) for amount in (2, 3, 4)]
    for seconds, path in enumerate(paths):
        os.utime(path, (seconds, seconds))
    monkeypatch.setattr(cache, "MAX_BYTES", paths[0].stat().st_size * 7 // 2)
    assert not compiles(2)
    newest = file_of(5, folder)
    assert set(folder.iterdir()) == {paths[0], paths[2], newest}


def test_the_folder_is_listed_only_at_first_and_when_it_may_be_full(folder, monkeypatch):
    listings, files = [], cache.files
    monkeypatch.setattr(cache, "files", lambda: listings.append(None) or files())
    monkeypatch.setattr(cache, "MAX_BYTES", 64 * 1024)
    for number in range(100):
        cache.write(cache.key_of(str(number)), bytes(992))  # 1,024 with its checksum
        assert sum(each.st_size for each in files().values()) <= cache.MAX_BYTES
    assert len(listings) == 1 + 8


def test_only_its_own_files_are_ever_deleted(folder, monkeypatch):
    own = file_of(1, folder)
    own.with_name(f"{own.name}.draft_01").write_bytes(b"left by a killed process")
    foreign = {folder / name for name in ("notes.txt", "my.kernel", own.stem, f"old-{own.name}")}
    for path in foreign:
        path.write_text("mine")
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    assert compiles(2)
    assert set(folder.iterdir()) == foreign


def test_an_empty_variable_turns_it_off(tmp_path, monkeypatch):
    monkeypatch.setenv("SKIMCONV_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert compiles()
    assert compiles()
    assert list(tmp_path.iterdir()) == []
