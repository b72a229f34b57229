"""How the supervisor and its children talk: tickets down one shared socket, reports up pipes."""

import errno
import os
import select
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from ..records import Claim, Failure, Outcome

# Room for the largest ticket: an inline payload, or a loss with its stack.
_DATAGRAM = 64 * 1024
_HEADER = 4


class Ticket(msgspec.Struct, array_like=True, gc=False):
    number: int
    # On the monotonic clock, which all processes share. No child starts a ticket after this, so
    # from then on the supervisor may take back one that no child has announced.
    start_by: float
    claim: Claim
    # Set when the job is not to be run: its process is gone, and its policy must decide.
    loss: Failure | None = None
    lost_after: float = 0.0


class Report(msgspec.Struct, array_like=True, gc=False):
    """Without an outcome it only makes the supervisor look around."""

    ticket: int = 0
    outcome: Outcome | None = None
    # From maintenance, once each of its steps has had a whole pass.
    maintained: bool = False


_encode = msgspec.msgpack.encode
_decode_ticket = msgspec.msgpack.Decoder(Ticket).decode
_decode_report = msgspec.msgpack.Decoder(Report).decode


def readable(fds: Iterable[int], timeout: float) -> set[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return {fd for fd, _ in poll.poll(max(0.0, timeout) * 1000)}


class Tickets:
    """Any free child takes the next ticket, with no round trip. Datagrams keep each one whole."""

    def __init__(self) -> None:
        self.sender, self.receiver = socket.socketpair(type=socket.SOCK_DGRAM)
        for end, buffer in (self.sender, socket.SO_SNDBUF), (self.receiver, socket.SO_RCVBUF):
            end.setblocking(False)
            end.setsockopt(socket.SOL_SOCKET, buffer, 1024 * 1024)

    def offer(self, ticket: Ticket) -> bool:
        """False if the channel is full."""
        try:
            self.sender.send(_encode(ticket))
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ENOBUFS):
                raise
            return False
        return True

    def take(self) -> Ticket | None:
        try:
            return _decode_ticket(self.receiver.recv(_DATAGRAM))
        except BlockingIOError:
            return None


class ReportWriter:
    def __init__(self, fd: int) -> None:
        self._pipe = os.fdopen(fd, "wb")
        self._lock = threading.Lock()

    def send(self, report: Report) -> None:
        data = _encode(report)
        with self._lock:
            self._pipe.write(len(data).to_bytes(_HEADER) + data)
            self._pipe.flush()


class ReportReader:
    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.at_end = False
        self._buffer = bytearray()

    def read(self) -> list[Report]:
        """Every whole report that has been written so far."""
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
