"""A throwaway PostgreSQL cluster on a free loopback port."""

import glob
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.ports import free_port

# PostgreSQL and PgBouncer refuse to run as root.
SERVER_USER = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None


def find_programs():
    """The folder with initdb and pg_ctl, or None. Debian and Homebrew keep it off PATH."""
    patterns = [
        "/usr/lib/postgresql/*/bin/initdb",
        "/usr/pgsql-*/bin/initdb",
        "/opt/homebrew/opt/postgresql*/bin/initdb",
        "/usr/local/opt/postgresql*/bin/initdb",
    ]
    installed = [path for pattern in patterns for path in sorted(glob.glob(pattern), reverse=True)]
    initdb = next(filter(None, [shutil.which("initdb"), *installed]), None)
    return initdb and Path(initdb).resolve().parent


def server_folder():
    folder = Path(tempfile.mkdtemp(prefix="deadletter-"))
    if SERVER_USER:
        shutil.chown(folder, SERVER_USER)
    return folder


class Cluster:
    """Use as a context manager. The superuser is `postgres`, with no password."""

    def __init__(self, durable=False):
        self.programs = find_programs()
        if not self.programs:
            raise RuntimeError("PostgreSQL's server programs (initdb, pg_ctl) are not installed.")
        self.port = free_port()
        self.durable = durable

    def __enter__(self):
        self.folder = server_folder()
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        with (self.folder / "data/postgresql.conf").open("a") as conf:
            conf.write(
                f"port = {self.port}\nlisten_addresses = '127.0.0.1'\n"
                f"unix_socket_directories = ''\nfsync = {'on' if self.durable else 'off'}\n"
            )
        self.start()
        return self

    def __exit__(self, *exc_info):
        try:
            self.stop("immediate")
        finally:
            shutil.rmtree(self.folder)

    def start(self, *options):
        self._run("pg_ctl", "start", "-w", "-l", "log", *options)

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "-w", "-m", mode)

    def dump(self, path):
        where = ["-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres"]
        subprocess.run([self.programs / "pg_dump", *where, "-f", path], check=True)

    def _run(self, program, *args):
        done = subprocess.run(
            [self.programs / program, "-D", "data", *args],
            cwd=self.folder,
            user=SERVER_USER,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            log = self.folder / "log"
            cause = log.read_text()[-2000:] if log.exists() else ""
            raise RuntimeError(f"{program} failed:\n{done.stdout}{done.stderr}{cause}")
