"""How much memory this process may use: the machine's, or less inside a container."""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# By the type of the file system. Past `memory.high` a process is throttled, not killed.
_LIMIT_FILES = {"cgroup": ["memory.limit_in_bytes"], "cgroup2": ["memory.max", "memory.high"]}
_GROUP = re.compile(r"^\d+:(.*?):(.*)$", re.MULTILINE)
_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", re.MULTILINE)
_INHERITED = re.compile(r"^hierarchical_memory_limit (\d+)$", re.MULTILINE)


def usable_bytes() -> int:
    return min([_physical_bytes(), *cgroup_limits(Path("/proc/self"))])


def _physical_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, then the total
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cgroup_limits(process: Path) -> Iterator[int]:
    """Those of the process's control groups and of all above them, in versions 1 and 2."""
    for kind, folder in _cgroup_folders(process):
        for name in _LIMIT_FILES[kind]:
            if (limit := _text(folder / name).strip()).isdecimal():
                yield int(limit)
        if kind == "cgroup":  # it also tells of the groups that a container cannot see
            yield from map(int, _INHERITED.findall(_text(folder / "memory.stat")))


def _cgroup_folders(process: Path) -> Iterator[tuple[str, Path]]:
    groups = {}
    for controllers, group in _GROUP.findall(_text(process / "cgroup")):
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for root, mount, kind, options in _MOUNT.findall(_text(process / "mountinfo")):
        if kind in groups and (kind == "cgroup2" or "memory" in options.split(",")):
            # A container may have only its own group mounted, under the host's name for it.
            with contextlib.suppress(ValueError):
                below = groups[kind].relative_to(_unescaped(root))
                for each in below, *below.parents:
                    yield kind, Path(_unescaped(mount), each)


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
