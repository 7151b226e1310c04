"""What the operating system still lets this process have: memory, and memory maps."""

import functools
import os
from pathlib import Path

import psutil

ROOT = Path("/")

# For each version of Linux's control groups: its folder, its files for the limit and the usage, and
# the entry in memory.stat for cached files, which count as used but are given up on demand.
_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}
_UNLIMITED = 2**60


def free_memory() -> float:
    """The least of the bytes that the machine, a container or job, and `ulimit -v` have left."""
    free = [psutil.virtual_memory().available]
    for folder, limit, usage, cached in _limited_groups(ROOT):
        statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        free.append(limit - int((folder / usage).read_text()) + int(statistics.get(cached, 0)))
    if granted := _slurm_grant():
        free.append(granted - psutil.Process().memory_info().rss)
    if psutil.LINUX and (addresses := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free.append(addresses - psutil.Process().memory_info().vms)
    return max(0, min(free))


@functools.cache
def _limited_groups(root: Path) -> list[tuple[Path, int, str, str]]:
    """The control groups with a memory limit, among this process's own and those above it."""
    listing, found = root / "proc/self/cgroup", []
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, own = line.split(":", 2)
        if controller not in _GROUPS:
            continue
        mount, limit, usage, cached = _GROUPS[controller]
        for group in (Path(own), *Path(own).parents):
            folder = root / mount / group.relative_to("/")
            text = (folder / limit).read_text().strip() if (folder / limit).exists() else ""
            if text.isdecimal() and int(text) < _UNLIMITED and (folder / "memory.stat").exists():
                found.append((folder, int(text), usage, cached))
    return found


def _slurm_grant() -> int:
    """The bytes that a SLURM job has on this node, or 0. Some clusters poll, and use no group."""
    node, each, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return (node or each * cpus) * 2**20


def share_of_maps() -> float:
    """How much of Linux's limit on memory maps this process has used. Other systems have none."""
    limit, maps = ROOT / "proc/sys/vm/max_map_count", ROOT / "proc/self/maps"
    if not limit.exists():
        return 0.0
    return maps.read_bytes().count(b"\n") / int(limit.read_text())
