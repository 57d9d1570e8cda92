"""Which ranks see the same `output_dir`, and how a file on one node's disk gets to another's.

Every method is collective. Files are named relative to `output_dir`, whose path may differ from node to node.
"""

import contextlib
import re
import uuid
from collections.abc import Iterable
from pathlib import Path

from mindtrain.checkpoint.mirror import Mirror
from mindtrain.parallel.host_group import HostGroup

_CHUNK_BYTES = 32 << 20


def one_of(ranks: list[int], name: str) -> int:
    """Pick a rank to deal with a file. A shard goes to the rank that wrote it if possible, or else to each in turn."""
    number = int(match[1]) if (match := re.search(r"rank_(\d+)\.\w+$", name)) else 0
    return number if number in ranks else ranks[number % len(ranks)]


class Disks:
    def __init__(self, folder: Path, hosts: HostGroup, mirror: Mirror | None) -> None:
        self.folder, self.hosts, self.mirror = folder, hosts, mirror
        self.leaders: list[int] = hosts.gather(self._find_leader()) if hosts.ranks > 1 else [0]
        """For each rank, the one rank of its disk that writes manifests and removes files there."""
        self.leader = self.leaders[hosts.rank]
        self.is_leader, self.is_shared = self.leader == hosts.rank, len(set(self.leaders)) == 1

    def _find_leader(self) -> int:
        """Elect one rank on each disk. All try to create the same file, rank 0 first, and one on each disk succeeds.

        This works over NFS too, where a listing may not yet show another node's file.
        """
        hosts = self.hosts
        claim = self.folder / f".disk_{hosts.first_ranks(uuid.uuid4().bytes).hex()}"
        for is_my_turn in (hosts.rank == 0, hosts.rank > 0):
            if is_my_turn:
                with contextlib.suppress(FileExistsError), claim.open("x") as file:
                    file.write(str(hosts.rank))
            hosts.wait_for_all()
        leader = int(claim.read_text())
        hosts.wait_for_all()
        if leader == hosts.rank:
            claim.unlink()
        return leader

    def _sizes(self, names: Iterable[str]) -> list[dict[str, int]]:
        """Return, for each rank, the size of each of the files that its disk's leader named and has."""
        present = (name for name in names if self.is_leader and (self.folder / name).is_file())
        gathered = self.hosts.gather({name: (self.folder / name).stat().st_size for name in present})
        return [gathered[leader] for leader in self.leaders]

    def holders(self, names: Iterable[str]) -> dict[str, list[int]]:
        """Return the ranks that can read each of these files. Those that no disk has are left out."""
        found: dict[str, list[int]] = {}
        for rank, sizes in enumerate(self._sizes(names)):
            for name in sizes:
                found.setdefault(name, []).append(rank)
        return found

    def fetch(self, names: Iterable[str], under: str) -> None:
        """Get these files onto this rank's disk, from the bucket's folder `under` or else from another node."""
        missing = self.hosts.gather([name for name in names if not (self.folder / name).is_file()])
        wanting: dict[str, dict[int, list[int]]] = {}
        for rank, wanted in enumerate(missing):
            for name in wanted:
                wanting.setdefault(name, {}).setdefault(self.leaders[rank], []).append(rank)
        if not wanting:
            return
        own = {
            name
            for name, disks in wanting.items()
            for ranks in disks.values()
            if one_of(ranks, name) == self.hosts.rank
        }
        self.hosts.patiently(lambda: self._download(own, under))
        own = {name for name in own if not (self.folder / name).is_file()}
        sizes = self._sizes(wanting)
        for name in sorted(set().union(*self.hosts.gather(list(own)))):
            if (source := next((rank for rank, held in enumerate(sizes) if name in held), None)) is not None:
                self._send(self.folder / name, sizes[source][name], source, receives=name in own)
        self.hosts.wait_for_all()

    def _download(self, names: set[str], under: str) -> None:
        if self.mirror and names:
            stored = self.mirror.bucket.listing(under)
            for name in sorted(names & stored.keys()):
                self.mirror.bucket.download(name, stored[name], self.folder / name)

    def _send(self, path: Path, size: int, source: int, receives: bool) -> None:
        draft = path.with_name(f".{path.name}.draft")
        with contextlib.ExitStack() as files:
            reader = files.enter_context(path.open("rb")) if source == self.hosts.rank else None
            if receives:
                path.parent.mkdir(parents=True, exist_ok=True)
            writer = files.enter_context(draft.open("wb")) if receives else None
            for start in range(0, size, _CHUNK_BYTES):
                length = min(_CHUNK_BYTES, size - start)
                chunk = self.hosts.broadcast(reader.read(length) if reader else b"", length, source)
                if writer:
                    writer.write(chunk)
        if receives:
            draft.replace(path)
