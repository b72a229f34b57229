"""The child process that runs the maintenance scheduler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..core.processes import readable
from ..maintenance import scheduler
from . import memory
from .channels import ChildReport, ReportWriter
from .options import Options
from .slot_table import SlotTable


class MaintenanceChild:
    """Connects the scheduler to the supervisor, as its `SupervisedProcess`."""

    def __init__(self, options: Options, fds: Sequence[int]) -> None:
        table_fd, reports_fd, self._stop_fd = fds
        self._table = SlotTable(table_fd, scheduler.THREADS)
        self._reports = ReportWriter(reports_fd)
        self._options = options

    def run(self) -> None:
        memory.start_and_cap()
        self._table.record_stacks()
        options = self._options
        scheduler.Scheduler(self, options.name, options.queues, options.burst).run()

    def wait_for_stop(self, seconds: float) -> bool:
        return bool(readable([self._stop_fd], seconds))

    @contextmanager
    def time_limit(self, thread: int, seconds: float) -> Iterator[None]:
        # Each slot shows a negative number of its own, which no job's assignment can have.
        self._table.announce(thread, -1 - thread, seconds)
        yield
        self._table.clear(thread)

    def wake_supervisor(self, first_pass_done: bool) -> None:
        self._reports.send(ChildReport(first_pass_done=first_pass_done))
