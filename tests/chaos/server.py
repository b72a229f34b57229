"""The database of a run: a cluster whose disk can fill, and whose place a replica can take."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import psycopg

from tests.support.disks import SmallDisk, can_make_disks
from tests.support.postgres import SERVER_USER, Cluster, server_folder


class Server(Cluster):
    """If a small disk can be made, the tables and indexes are on it. The log never is."""

    def __init__(self, disk_mib):
        super().__init__(durable=True)
        self._disk_mib = disk_mib
        self.disk = SmallDisk(disk_mib) if can_make_disks() else None
        self._cleanup = ExitStack()

    def __enter__(self):
        super().__enter__()
        if self.disk:
            self._cleanup.enter_context(self.disk)
            with self.connect() as db:
                db.execute(f"CREATE TABLESPACE small LOCATION '{self.disk.path}'")
                db.execute("ALTER DATABASE postgres SET default_tablespace = small")
        return self

    def __exit__(self, *exc_info):
        with self._cleanup:
            super().__exit__(*exc_info)

    def connect(self):
        return psycopg.connect(host="127.0.0.1", port=self.port, user="postgres", autocommit=True)

    def count_in_log(self, text):
        return (self.folder / "log").read_text(errors="replace").count(text)

    def promote(self):
        self._run("pg_ctl", "promote", "-w")

    @contextmanager
    def replica(self):
        """Yields a streaming replica on another port."""
        replica = Server(self._disk_mib)
        replica.folder = server_folder()
        try:
            if replica.disk:
                replica._cleanup.enter_context(replica.disk)
            self._copy_to(replica)
            (replica.folder / "data/standby.signal").touch()
            primary = f"host=127.0.0.1 port={self.port} user=postgres"
            replica.start("-o", f"-p {replica.port} -c primary_conninfo='{primary}'")
            yield replica
        finally:
            with replica._cleanup:
                if (replica.folder / "data/postmaster.pid").exists():
                    replica.stop("immediate")
                shutil.rmtree(replica.folder)

    def move_address_to(self, replica):
        """After this server has stopped, restart the replica on its port, still read-only."""
        replica.stop()
        for name in "folder", "disk", "_cleanup":
            ours, theirs = getattr(self, name), getattr(replica, name)
            setattr(self, name, theirs), setattr(replica, name, ours)
        self.start()

    def _copy_to(self, replica):
        where = ["-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres", "-D", "data"]
        moved = [f"-T{self.disk.path}={replica.disk.path}"] if self.disk else []
        command = [self.programs / "pg_basebackup", *where, *moved, "-c", "fast", "--no-sync"]
        subprocess.run(command, cwd=replica.folder, user=SERVER_USER, check=True)
