"""The limits of control groups, read from made-up files, and the allowance that follows them."""

import pytest

from skimconv.core import memory, ram

MB = 1 << 20
UNLIMITED = 9223372036854771712  # as version 1 writes it
V1 = "40 36 0:36 {} {}/memory rw,relatime shared:9 - cgroup cgroup rw,memory"
V2 = "46 36 0:42 {} {} rw,nosuid - cgroup2 cgroup2 rw,nsdelegate"
CPU = "37 36 0:33 {} {}/cpu rw - cgroup cgroup rw,cpu,cpuacct"
DISK = "25 1 254:0 {} {} rw - ext4 /dev/vda rw"

# The process's groups, the mounts, the group that they show, the files under them, and the limit.
SYSTEMS = {
    "v2 container": ("0::/", [DISK, V2], "/", {"memory.max": 512 * MB}, 512 * MB),
    "v2 unlimited": ("0::/", [V2], "/", {"memory.max": "max", "memory.high": "max"}, None),
    "v2 throttled": ("0::/a", [V2], "/", {"a/memory.max": 9 * MB, "a/memory.high": MB}, MB),
    "v2 limited above": (
        "0::/pods/pod1/app",
        [V2],
        "/",
        {
            "pods/memory.max": 9 * MB,
            "pods/pod1/memory.max": 5 * MB,
            "pods/pod1/app/memory.max": "max",
            "pods/other/memory.max": MB,
        },
        5 * MB,
    ),
    "v2 limited below": ("0::/a", [V2], "/", {"a/memory.max": 7, "a/b/memory.max": 3}, 7),
    "v1 container": (
        "5:cpu,cpuacct:/other\n4:memory:/docker/f00\n0::/",
        [CPU, V1],
        "/docker/f00",
        {"memory/memory.limit_in_bytes": 64 * MB, "cpu/memory.limit_in_bytes": 1},
        64 * MB,
    ),
    "v1 beside v2": (
        "4:memory:/a/b\n1:cpu:/\n0::/",
        [V1, V2],
        "/",
        {"memory/a/b/memory.limit_in_bytes": UNLIMITED, "memory/a/memory.limit_in_bytes": MB},
        MB,
    ),
    "v1 limited out of sight": (
        "4:memory:/pod/app",
        [V1],
        "/pod/app",
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {3 * MB}\ntotal_rss 1",
        },
        3 * MB,
    ),
    "another group's mount": ("0::/a", [V2], "/b", {"memory.max": MB}, None),
    "damaged": ("0::/\nnonsense", ["nonsense", V2], "/", {"memory.max": "-1x"}, None),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_tightest_limit_over_the_process_counts(system, tmp_path):
    groups, mounts, root, files, expected = SYSTEMS[system]
    top = tmp_path / "control groups"
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(f"{content}\n".encode())
    lines = [each.format(root, top.as_posix().replace(" ", r"\040")) for each in mounts]
    (tmp_path / "mountinfo").write_bytes("\n".join([*lines, ""]).encode())
    (tmp_path / "cgroup").write_bytes(f"{groups}\n".encode())
    assert min(ram.cgroup_limits(tmp_path), default=None) == expected


def test_a_system_without_control_groups_has_no_limit(tmp_path):
    assert not [*ram.cgroup_limits(tmp_path)]


def test_the_allowance_is_a_share_of_the_limit_or_of_the_machine(monkeypatch):
    monkeypatch.delenv("SKIMCONV_KEEP_MB", raising=False)
    monkeypatch.setattr(ram, "cgroup_limits", lambda process: [UNLIMITED, 256 * MB])
    assert memory._allowance() == 16 * MB
    monkeypatch.setattr(ram, "cgroup_limits", lambda process: [UNLIMITED])
    assert 256 * MB < ram.usable_bytes() < 1 << 48
    assert 16 * MB < memory._allowance() <= 1024 * MB
