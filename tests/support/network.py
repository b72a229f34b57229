"""Things to put between a worker and PostgreSQL, all on loopback."""

import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

from tests.support.ports import free_port
from tests.support.postgres import SERVER_USER, server_folder
from tests.support.workers import wait_until


class Relay:
    """Passes bytes on, until `go_silent` makes the open connections swallow them."""

    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self._open = []
        self._silent = set()
        self.refusing = False
        # Drop the first connection that sends these bytes and then a COMMIT, before its answer.
        self.lose_commit_after = None
        self.lost_commits = 0
        self._doomed = set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._close(self._server, *self._open)

    def go_silent(self):
        self._silent.update(self._open)

    def cut_off(self):
        self.refusing = True
        self._close(*self._open)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._server.accept()
                server = socket.socket()
                if self.refusing or server.connect_ex(self._target):
                    self._close(client, server)
                    continue
                self._open += [client, server]
                for pair in (client, server), (server, client):
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if self.lose_commit_after and self.lose_commit_after in data:
                    self.lose_commit_after = None
                    self._doomed.add(sink)
                elif source in self._doomed and b"COMMIT" in data:
                    self.lost_commits += 1
                    break
                if source not in self._silent:
                    sink.sendall(data)
        if source not in self._silent:
            self._close(source, sink)

    def _close(self, *sockets):
        for item in sockets:
            with suppress(OSError):
                item.shutdown(socket.SHUT_RDWR)
            item.close()


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@contextmanager
def pgbouncer(target_port, pool_size=2, log=None):
    """PgBouncer in transaction mode. Yields its port."""
    folder, port = server_folder(), free_port()
    (folder / "users").write_text('"postgres" ""\n')
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={target_port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = trust\nauth_file = users\npool_mode = transaction\n"
        f"default_pool_size = {pool_size}\nserver_login_retry = 1\n"
    )
    # In its own session, so that Ctrl-C leaves it up for those who are still cleaning up.
    process = subprocess.Popen(
        [find_pgbouncer(), "pgbouncer.ini"],
        cwd=folder,
        user=SERVER_USER,
        stderr=log,
        start_new_session=True,
    )

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening)
        yield port
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder)
