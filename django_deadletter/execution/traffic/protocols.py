"""Reads requests and answers from the first bytes that pass on a connection."""

import re
from collections.abc import Callable
from functools import partial

from ...policy.recognise import is_refusal
from .evidence import Traffic

Bytes = bytes | bytearray | memoryview

_HTTP_REQUEST = re.compile(rb"([A-Z-]+) \S+ HTTP/1\.[01]\r\n")
# Interim answers, such as "100 Continue", come before the one that counts.
_HTTP_ANSWER = re.compile(rb"(?>HTTP/1\.. 10[023].*?\r\n\r\n)*+HTTP/1\.. (?!10[023])(\d{3})", re.S)
# None of these commands delivers a mail. Only the message that follows DATA does.
_SMTP_COMMAND = re.compile(
    rb"(?:(?:[EL]HLO |HELO |AUTH |MAIL FROM:|RCPT TO:<(?P<recipient>[^>\r\n]*)>)[^\r\n]*"
    rb"|STARTTLS|DATA|RSET|NOOP|QUIT)\r\n",
    re.I,
)
_SMTP_ANSWER = re.compile(rb"(\d{3})")
_SMTP_SEND_CREDENTIALS = 334
_SMTP_SEND_MESSAGE = 354
_TLS_RECORD = re.compile(rb"[\x14-\x17]\x03[\x00-\x04]")
_LONGEST_HEAD = 4096


class Conversation:
    """What one effect says on one connection. Any protocol but HTTP/1 and SMTP leaves doubt."""

    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic
        self._awaited: tuple[re.Pattern[bytes], Callable[[int], None]] | None = None
        # The start of the awaited answer, until its status has arrived.
        self._head = b""
        self._is_in_request = False
        self._is_encrypted = False
        self._smtp_prompt = 0

    def wrote(self, data: Bytes) -> None:
        self.traffic.used_network()
        prompt, self._smtp_prompt = self._smtp_prompt, 0
        if self._is_encrypted:
            return
        if prompt == _SMTP_SEND_MESSAGE:
            self._begin_request(_SMTP_ANSWER, self._message_answered)
        elif prompt == _SMTP_SEND_CREDENTIALS:
            self._await(_SMTP_ANSWER, partial(self._command_answered, None))
        elif request := _HTTP_REQUEST.match(data):
            if request[1] != b"CONNECT":  # That only asks a proxy for a connection.
                self._begin_request(_HTTP_ANSWER, self._request_answered)
        elif self._is_in_request:
            pass  # This is more of the request's body.
        elif command := _SMTP_COMMAND.fullmatch(data):
            self._await(_SMTP_ANSWER, partial(self._command_answered, command["recipient"]))
        elif _TLS_RECORD.match(data):
            # The plain text is seen on the `ssl.SSLObject` that encrypted it.
            self._is_encrypted = True
        else:
            self.traffic.sent()

    def read(self, data: Bytes) -> None:
        if self._awaited is None:
            return
        pattern, on_answer = self._awaited
        self._head += data[: _LONGEST_HEAD - len(self._head)]
        answer = pattern.match(self._head)
        if answer or len(self._head) == _LONGEST_HEAD:
            self._awaited, self._head, self._is_in_request = None, b"", False
        if answer:
            on_answer(int(answer[1]))

    def _await(self, pattern: re.Pattern[bytes], on_answer: Callable[[int], None]) -> None:
        self._awaited, self._head = (pattern, on_answer), b""

    def _begin_request(self, pattern: re.Pattern[bytes], on_answer: Callable[[int], None]) -> None:
        self.traffic.sent()
        self._is_in_request = True
        self._await(pattern, on_answer)

    def _request_answered(self, status: int) -> None:
        self.traffic.answered(f"http_{status}")
        if is_refusal(status):
            self.traffic.refused()
        elif status >= 400:
            self.traffic.failed()

    def _command_answered(self, recipient: bytes | None, code: int) -> None:
        self._smtp_prompt = code
        if 400 <= code < 600:
            self.traffic.answered(f"smtp_{code}")
            if recipient:
                self.traffic.recipient_refused(recipient.decode(errors="replace"), str(code))

    def _message_answered(self, code: int) -> None:
        if 400 <= code < 600:
            self.traffic.answered(f"smtp_{code}")
            self.traffic.refused()
