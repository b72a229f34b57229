"""How the supervisor and its children talk: tickets down one shared socket, reports up pipes."""

import errno
import os
import socket
from contextlib import suppress

import msgspec

from ..core.records import Claim, Failure, Outcome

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
_decode_tickets = msgspec.msgpack.Decoder(list[Ticket]).decode
_decode_report = msgspec.msgpack.Decoder(Report).decode


class Tickets:
    """Any free child takes the next bundle, with no round trip. Datagrams keep each one whole."""

    def __init__(self) -> None:
        self.sender, self.receiver = socket.socketpair(type=socket.SOCK_DGRAM)
        for end, buffer in (self.sender, socket.SO_SNDBUF), (self.receiver, socket.SO_RCVBUF):
            end.setblocking(False)
            end.setsockopt(socket.SOL_SOCKET, buffer, 1024 * 1024)

    def offer(self, bundle: list[Ticket]) -> int:
        """How many of them were sent: none if the channel is full."""
        while len(data := _encode(bundle)) > _DATAGRAM and len(bundle) > 1:
            bundle = bundle[: len(bundle) // 2]
        try:
            self.sender.send(data)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ENOBUFS):
                raise
            return 0
        return len(bundle)

    def take(self) -> list[Ticket]:
        try:
            return _decode_tickets(self.receiver.recv(_DATAGRAM))
        except BlockingIOError:
            return []


class ReportWriter:
    def __init__(self, fd: int) -> None:
        # Its own lock keeps each thread's write in one piece.
        self._pipe = os.fdopen(fd, "wb")

    def send(self, report: Report) -> None:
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
