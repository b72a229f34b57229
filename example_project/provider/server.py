"""
The provider's HTTP side, on loopback. Bodies are JSON or a form.

    POST /v1/charges    source, amount; honours Idempotency-Key
    POST /v1/refunds    charge, amount; honours Idempotency-Key
    POST /v1/mail       to, subject
    POST /v1/invoices   order
    POST /v1/parcels    order
    POST /mode          mode, and optionally only, retry_after, delay
    GET  /counts
"""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl

from .service import Answer, Service, refusal


class Handler(BaseHTTPRequestHandler):
    server: "Provider"

    def do_GET(self) -> None:
        if self.path == "/counts":
            self.reply(Answer(200, self.server.service.counts()))
        else:
            self.reply(refusal(404, "resource_missing"))

    def do_POST(self) -> None:
        try:
            answer = self.post(self.read())
        except (TypeError, ValueError) as error:
            answer = Answer(400, {"error": {"code": "bad_request", "message": str(error)}})
        self.reply(answer)

    def read(self) -> dict[str, Any]:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        return dict(json.loads(body) if body.startswith("{") else parse_qsl(body))

    def post(self, data: dict[str, Any]) -> Answer:
        if self.path == "/mode":
            self.server.service.switch(**data)
            return Answer(200, data)
        return self.server.service.call(
            self.path.removeprefix("/v1/"),
            data,
            api_key=self.headers.get("Authorization", "").removeprefix("Bearer "),
            key=self.headers.get("Idempotency-Key", ""),
        )

    def reply(self, answer: Answer) -> None:
        self.server.closing.wait(answer.delay)
        body = json.dumps(answer.body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        with suppress(ConnectionError):  # The caller may have given up.
            self.send_response(answer.status)
            for name, value in (headers | answer.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Stay quiet. /counts says what happened."""


class Provider(ThreadingHTTPServer):
    """Serves from a thread while it is used as a context manager. Port 0 takes a free one."""

    request_queue_size = 128

    def __init__(self, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.service = Service()
        self.closing = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()
