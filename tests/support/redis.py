"""A throwaway Redis on a free loopback port."""

import shutil
import subprocess
import tempfile
import time

from tests.support.ports import free_port


class RedisServer:
    """Use as a context manager. It keeps nothing on disk, so `stop` and `start` empty it."""

    def __init__(self):
        if not shutil.which("redis-server"):
            raise RuntimeError("redis-server is not installed.")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def __enter__(self):
        import redis

        self.client = redis.Redis.from_url(self.url)
        self.folder = tempfile.mkdtemp(prefix="deadletter-")
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        import redis

        self.process = subprocess.Popen(
            ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        while self.process.poll() is None:
            try:
                return self.client.ping()
            except redis.ConnectionError:
                time.sleep(0.01)
        raise RuntimeError(f"redis-server exited with {self.process.returncode}.")

    def stop(self):
        self.client.close()
        self.process.kill()
        self.process.wait()
