"""A small file system in memory, which a test can really fill. It needs Linux's user namespaces."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

from tests.support.postgres import SERVER_USER, server_folder

_UNSHARE = ["unshare", "--map-root-user", "--mount"]


@cache
def can_make_disks():
    if not shutil.which("unshare"):
        return False
    trial = subprocess.run([*_UNSHARE, "true"], user=SERVER_USER, cwd="/", capture_output=True)
    return not trial.returncode


class SmallDisk:
    """
    A tmpfs at `path`. Use it as a context manager.

    It is mounted in a namespace of its own, so the machine's mounts are untouched, and it goes when
    this process does.
    """

    def __init__(self, mib):
        self._mib = mib

    def __enter__(self):
        self._folder = server_folder()
        mount = f"mount -t tmpfs -o size={self._mib}m,mode=700 small {self._folder}"
        self._holder = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", f"{mount} && echo mounted && exec cat"],
            user=SERVER_USER,
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._holder.stdout.readline() == b"mounted\n"
        self.path = Path(f"/proc/{self._holder.pid}/root{self._folder}")
        return self

    def __exit__(self, *exc_info):
        self._holder.communicate()
        self._folder.rmdir()

    def fill(self):
        """Take all the room that is left."""
        assert shutil.disk_usage(self.path).total == self._mib << 20, "This is another disk."
        self._run("dd", "if=/dev/zero", "of=ballast", "bs=1M", f"count={self._mib}")
        assert not shutil.disk_usage(self.path).free

    def free(self):
        self._run("rm", "ballast").check_returncode()

    def _run(self, *command):
        # Only the namespace's own user can write there.
        return subprocess.run(command, cwd=self.path, user=SERVER_USER, capture_output=True)
