"""Finds the Linux control groups whose limits bind this process."""

from collections.abc import Iterator
from pathlib import Path


def groups(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """The cgroup version and folder of this process's group, and of each one above it.

    A container sees only part of the tree, so a folder may not exist.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from ((1 if controllers else 2, mount / each) for each in (own, *own.parents))
