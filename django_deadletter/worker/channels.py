"""
The channels between the supervisor and its children.

Assignments go down one socket that all children share. Each child sends reports up its own pipe.
"""

import errno
import os
import socket
from contextlib import suppress

import msgspec

from ..core.records import Claim, Failure, Outcome

# A datagram has room for the largest assignment: an inline payload, and a loss's stack and log.
_DATAGRAM = 64 * 1024
_HEADER = 4


class Assignment(msgspec.Struct, array_like=True, gc=False):
    """A claimed job, on its way to whichever slot is free."""

    number: int
    # No child starts the job after this time, so from then on the supervisor may take back an
    # assignment that no child has announced. All processes share the monotonic clock.
    start_by: float
    claim: Claim
    # The failure of an attempt whose process is gone. The child then does not run the job, but
    # applies the task's retry policy, because that may run the project's code.
    loss: Failure | None = None
    # How many seconds that attempt had run, and what it had logged.
    lost_after: float = 0.0
    lost_log: str = ""


class ChildReport(msgspec.Struct, array_like=True, gc=False):
    """An assignment's outcome. A report without one only wakes the supervisor."""

    assignment: int = 0
    outcome: Outcome | None = None
    # Maintenance sets this once, when each of its services has had a whole pass.
    first_pass_done: bool = False


_encode = msgspec.msgpack.encode
_decode_bundle = msgspec.msgpack.Decoder(list[Assignment]).decode
_decode_report = msgspec.msgpack.Decoder(ChildReport).decode


class AssignmentChannel:
    """A datagram socket from which any free slot takes the next whole bundle of assignments."""

    def __init__(self) -> None:
        self.sender, self.receiver = socket.socketpair(type=socket.SOCK_DGRAM)
        for end, buffer in (self.sender, socket.SO_SNDBUF), (self.receiver, socket.SO_RCVBUF):
            end.setblocking(False)
            end.setsockopt(socket.SOL_SOCKET, buffer, 1024 * 1024)

    def offer(self, bundle: list[Assignment]) -> int:
        """Send the first assignments that fit, and return how many: 0 if the channel is full."""
        while len(data := _encode(bundle)) > _DATAGRAM and len(bundle) > 1:
            bundle = bundle[: len(bundle) // 2]
        try:
            self.sender.send(data)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ENOBUFS):
                raise
            return 0
        return len(bundle)

    def take(self) -> list[Assignment]:
        try:
            return _decode_bundle(self.receiver.recv(_DATAGRAM))
        except BlockingIOError:
            return []


class ReportWriter:
    def __init__(self, fd: int) -> None:
        # The buffered file's lock keeps each thread's write in one piece.
        self._pipe = os.fdopen(fd, "wb")

    def send(self, report: ChildReport) -> None:
        data = _encode(report)
        try:
            self._pipe.write(len(data).to_bytes(_HEADER) + data)
            self._pipe.flush()
        except BrokenPipeError:  # The supervisor is dead, which is no failure of this child's.
            os._exit(1)


class ReportReader:
    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.at_end = False
        self._buffer = bytearray()

    def read(self) -> list[ChildReport]:
        """Return every whole report that has been written so far."""
        buffer = self._buffer
        with suppress(BlockingIOError):
            while chunk := os.read(self.fd, 1 << 16):
                buffer += chunk
            self.at_end = True
        reports, start = [], 0
        while (body := start + _HEADER) <= len(buffer):
            end = body + int.from_bytes(buffer[start:body])
            if end > len(buffer):
                break
            reports.append(_decode_report(buffer[body:end]))
            start = end
        del buffer[:start]
        return reports
