"""
Celery on a throwaway Redis.

It is less durable than the others, which is in its favour. Redis keeps an append-only file and
syncs it once a second, so a power cut can lose the last second or two of enqueues and
acknowledgements. No result is stored. A job is acknowledged after it has run, so that a worker's
death does not lose it, and that acknowledgement is its success. Redis does not record when it
came, so the clock stops when the last one is seen. That is looked for every 10 ms once every job
has started.
"""

import re
import shutil
import socket
import time

from tests.support.ports import free_port

from ..support.site import Site
from . import THREADS

# With hiredis, redis-py parses replies in C.
REQUIREMENTS = ["celery[redis]", "hiredis"]
SETTINGS = {
    "CELERY": {
        "task_acks_late": True,
        "task_ignore_result": True,
        "worker_enable_remote_control": False,
        # By default it closes Django's connection after each job, whatever CONN_MAX_AGE says.
        "CELERY_DB_REUSE_MAX": 10**9,
    },
}
CONNECTION: dict[str, object] = {}
JOBS = {"noop": 3_500, "insert": 2_000, "sleep": 1_500}
BULK = 0


def serve(site: Site) -> None:
    if not shutil.which("redis-server"):
        raise RuntimeError("Celery needs redis-server. Install it, or leave Celery out of --peers.")
    port = site.settings["REDIS_PORT"] = free_port()
    options = f"--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync everysec"
    site.start("redis-server", *options.split(), "--save", "", "--dir", str(site.log.parent))
    site.wait_until(lambda: "Ready to accept connections" in site.log.read_text(), timeout=30)


def enqueue_one(kind: str, number: int) -> None:
    from ..app.on_celery import perform

    perform.delay(kind, number)


def enqueue(kind: str, count: int) -> None:
    for number in range(count):
        enqueue_one(kind, number)


def start(site: Site, kind: str = "noop") -> None:
    # Each process runs the jobs that it fetches. The default pool sends them all through a parent,
    # and is slower. With many threads the default prefetch, 4 for each, is plenty.
    pool = "solo --concurrency 1 --prefetch-multiplier 100"
    if kind == "sleep":
        pool = f"threads --concurrency {THREADS}"
    # Workers need not talk to each other, and log no lines for a success by default.
    options = f"--pool {pool} --without-gossip --without-mingle --without-heartbeat"
    for _ in range(2):
        site.start(
            site.python,
            "-m",
            "celery",
            "--app",
            "benchmarks.app.on_celery",
            "worker",
            *options.split(),
        )


def stored(site: Site) -> int:
    return int(_ask(site, "LLEN celery").split()[0].removeprefix(":"))


def successes(site: Site) -> tuple[int, float]:
    # An acknowledgement is the one HDEL that takes the job out of `unacked`.
    return _calls(site).get("hdel", 0), time.time()


def commands(site: Site) -> int:
    return sum(calls for name, calls in _calls(site).items() if name not in ("info", "quit"))


def _calls(site: Site) -> dict[str, int]:
    found = re.findall(r"cmdstat_(\S+):calls=(\d+)", _ask(site, "INFO commandstats"))
    return {name: int(calls) for name, calls in found}


def _ask(site: Site, command: str) -> str:
    with socket.create_connection(("127.0.0.1", site.settings["REDIS_PORT"]), 10) as redis:
        redis.sendall(f"{command}\r\nQUIT\r\n".encode())
        return redis.makefile().read()
