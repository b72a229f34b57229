"""Servers on loopback that answer as they are told, and count what reaches them."""

import select
import socket
import socketserver
import ssl
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

HANG_UP = None


class StandIn(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.connections = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.002], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.close()

    def close(self):
        """Refuse new connections from now on."""
        self.shutdown()
        self.server_close()

    def verify_request(self, request, client_address):
        self.connections += 1
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return True

    def handle_error(self, request, client_address):
        """Clients are meant to break off."""


class WebServer(StandIn):
    """
    Gives each request the next answer, and repeats the last. It is a proxy for CONNECT too.

    An answer is a status, (status, headers, body), `HANG_UP`, or a function that returns one.
    """

    def __init__(self, *answers, certificate=None):
        super().__init__(WebHandler)
        self.answers, self.requests, self.tls = answers, 0, None
        self.url = f"http://127.0.0.1:{self.port}"
        if certificate:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(certificate)
            self.url = f"https://localhost:{self.port}"

    def finish_request(self, request, client_address):
        with self.tls.wrap_socket(request, server_side=True) if self.tls else request as sock:
            super().finish_request(sock, client_address)


class WebHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server = self.server
        server.requests += 1
        answer = server.answers[min(server.requests, len(server.answers)) - 1]
        answer = answer() if callable(answer) else answer
        if answer is HANG_UP:
            self.close_connection = True
            return
        usual = b'{"error": {"type": "api_error", "message": "No."}}'
        status, headers, body = answer if isinstance(answer, tuple) else (answer, {}, usual)
        self.send_response(status)
        headers = {"Content-Type": "application/json", "Content-Length": len(body), **headers}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_DELETE = do_POST

    def do_CONNECT(self):
        if self.server.answers:
            return self.do_POST()
        port = int(self.path.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as target, suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {target: self.connection, self.connection: target}
            while data := (source := select.select(other, [], [])[0][0]).recv(65536):
                other[source].sendall(data)
        self.close_connection = True
        return None

    def log_message(self, *args):
        pass


class MailServer(StandIn):
    """
    Answers the lines that start with a key of `refusals` with its code, or hangs up for `HANG_UP`.

    The key "greeting" is the first answer, and "." is the end of a message. Refusals begin once
    `after` mails were accepted.
    """

    def __init__(self, refusals, after=0, certificate=None):
        super().__init__(MailHandler)
        self.refusals, self.after, self.certificate, self.mails = refusals, after, certificate, 0


class MailHandler(socketserver.StreamRequestHandler):
    usual = {
        "greeting": 220,
        "ehlo": "250-hello\r\n250-STARTTLS\r\n250 AUTH LOGIN",
        "starttls": 220,
        "auth": "334 UGFzc3dvcmQ6",
        "cgfzc3dvcmq=": 235,  # "password"
        "data": 354,
        "quit": 221,
    }

    def handle(self):
        line = "greeting"
        while line and (reply := self.reply_to(line)) is not HANG_UP:
            self.server.mails += line == ".\r\n" and reply == 250
            self.wfile.write(f"{reply} \r\n".encode())
            if line.startswith("starttls"):
                tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                tls.load_cert_chain(self.server.certificate)
                self.request = tls.wrap_socket(self.request, server_side=True)
                self.setup()
            line = self.rfile.readline().decode().lower()
            while reply == 354 and line not in {".\r\n", ""}:
                line = self.rfile.readline().decode()

    def reply_to(self, line):
        refusals = self.server.refusals if self.server.mails >= self.server.after else {}
        replies = [*refusals.items(), *self.usual.items()]
        return next((reply for start, reply in replies if line.startswith(start)), 250)


def write_certificate(path):
    """A self-signed certificate for localhost, in one file with its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=localhost")
    day = timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(certificate.public_bytes(pem) + secret)
    return str(path)
