"""Object code on disk. Any failure here only costs the time to compile again.

A file holds the SHA-256 of its key and its code, then the code: damaged code would not fail to
load but crash or compute wrongly, so nothing is used unchecked.
"""

import contextlib
import hashlib
import os
import re
import secrets
from pathlib import Path

import platformdirs

MAX_BYTES = 64 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size
# The folder may be the user's choice, so only names that this module makes are ever deleted.
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+)?")
# As last listed, plus what this process has written. Listing a full cache takes 0.1 s.
_sizes: dict[Path, int] = {}


def folder() -> Path | None:
    """SKIMCONV_CACHE_DIR, or the user's cache folder. None if the variable is set but empty."""
    chosen = os.environ.get("SKIMCONV_CACHE_DIR")
    if chosen is None:
        return platformdirs.user_cache_path("skimconv", appauthor=False)
    return Path(chosen) if chosen else None


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    home = folder()
    if home is None:
        return None
    path = home / f"{key}.kernel"
    try:
        content = path.read_bytes()
    except OSError:
        return None
    code = content[_DIGEST_BYTES:]
    if content[:_DIGEST_BYTES] != _checksum(key, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as recently used
    return code


def write(key: str, code: bytes) -> None:
    home = folder()
    if home is None:
        return
    with contextlib.suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Not `tempfile`, which on Windows tries two billion names in a folder that refuses all.
        draft = home / f"{key}.kernel.{secrets.token_hex(8)}"
        draft.touch(0o600, exist_ok=False)
        try:
            draft.write_bytes(_checksum(key, code) + code)
            draft.replace(home / f"{key}.kernel")
        finally:
            draft.unlink(missing_ok=True)
        if (size := _sizes.get(home, MAX_BYTES) + _DIGEST_BYTES + len(code)) > MAX_BYTES:
            size = _evict()
        _sizes[home] = size


def files() -> dict[Path, os.stat_result]:
    """The cache's files, drafts left by killed processes included."""
    found = {}
    home = folder()
    with contextlib.suppress(OSError):
        for path in home.iterdir() if home else ():
            if _OWN_NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):  # another process evicted it
                    found[path] = path.stat()
    return found


def _evict() -> int:
    """Drop the least recently used files until there is room for some more. Returns the size."""
    newest_first = sorted(files().items(), key=lambda file: -file[1].st_mtime_ns)
    kept = sum(status.st_size for _, status in newest_first)
    while kept > MAX_BYTES - MAX_BYTES // 16:
        path, status = newest_first.pop()
        path.unlink(missing_ok=True)
        kept -= status.st_size
    return kept
