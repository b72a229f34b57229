"""The options of one worker."""

from dataclasses import dataclass, field

from ..core.processes import new_worker_name
from ..store.connections.limits import Budget


@dataclass(frozen=True)
class Options:
    """What one run of `runworker` was asked to do."""

    processes: int
    threads: int
    # Empty means every queue.
    queues: tuple[str, ...]
    grace: float
    burst: bool
    # The supervisor touches this file as it loops, for a liveness probe.
    alive_file: str | None = None
    # The most connections that handlers have open to each database, or None for the default.
    connections: int | None = None
    name: str = field(default_factory=new_worker_name)

    @property
    def budget(self) -> Budget:
        return Budget(self.processes, self.connections)
