"""Where a job's processes find each other, and over which network interface."""

import os
from typing import NamedTuple

import psutil
import torch.distributed as dist


class Rendezvous(NamedTuple):
    """torch's store: a file, or the leader's address and port."""

    place: str
    port: int | None = None

    @classmethod
    def of(cls, store: dist.Store) -> "Rendezvous":
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if isinstance(store, dist.TCPStore):
            return cls(store.host, store.port)
        return cls(store.path)  # type: ignore[attr-defined]

    def connect(self) -> dist.Store:
        return dist.FileStore(self.place) if self.port is None else dist.TCPStore(self.place, self.port)


def use_interface_of(address: str) -> None:
    """Gloo would offer whatever the host's name resolves to, which on Debian and Ubuntu is 127.0.1.1."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
