"""Run the shop, its provider and a worker until Ctrl-C. PORT is the site's preferred port."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import django
from django.conf import settings
from django.core.management import call_command
from provider import Provider

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
Children = dict[str, subprocess.Popen[bytes]]


def main() -> None:
    # Not setdefault: the demo must never make its logins in another project's database.
    os.environ["DJANGO_SETTINGS_MODULE"] = "config.settings"
    django.setup()
    from shop import staging

    from django_deadletter.models import DeadLetter, Job

    with only_demo(), Provider(usable_port(8001)) as provider:
        call_command("migrate", verbosity=0)
        staging.create_logins()
        staging.start_incidents(provider)

        os.environ["SHOP_PROVIDER_URL"] = provider.url
        port = usable_port(int(os.environ.get("PORT", 8000)))
        site = ["runserver", "--noreload", f"127.0.0.1:{port}"]
        worker = ["runworker", "--processes", "3", "--grace", "2"]
        banner = f"""
    Shop      http://127.0.0.1:{port}/
    Admin     http://127.0.0.1:{port}/admin/django_deadletter/deadletter/
    Metrics   http://127.0.0.1:{port}/metrics
    Provider  {provider.url}/counts
    Logins    {", ".join(staging.LOGINS)} (password: {staging.PASSWORD})
"""
        with running(site=site, worker=worker) as children:
            wait(children, until=lambda: listens(port))
            print(f"{banner}\nThe provider is having a bad day. Watch the jobs fail.\n", flush=True)

            unfinished = Job.objects.filter(finished_at=None, pk__lte=Job.objects.latest("pk").pk)
            wait(children, until=lambda: not unfinished.exists())
            provider.service.switch("healthy")
            count = DeadLetter.objects.filter(state="open").count()
            # Once more, because the worker's log has pushed it off the screen.
            print(f"{banner}\nThe provider has recovered, and {count} dead letters are open.")
            print("Replay them in the admin. Ctrl-C stops everything.\n", flush=True)
            wait(children, until=lambda: False)


@contextmanager
def only_demo() -> Iterator[None]:
    """Two demos on one database would take each other's jobs."""
    settings.DATA_DIR.mkdir(parents=True, exist_ok=True)
    with (settings.DATA_DIR / "db.sqlite3.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit("The demo is already running. Stop it, or set SHOP_DATA to another folder.")
        yield


def usable_port(preferred: int) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free: int = probe.getsockname()[1]
    with suppress(OSError), socket.create_server(("127.0.0.1", preferred)):
        return preferred or free
    return free


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(**commands: list[str]) -> Iterator[Children]:
    manage = [sys.executable, str(Path(__file__).with_name("manage.py"))]
    children: Children = {}
    try:
        for name, command in commands.items():
            children[name] = subprocess.Popen([*manage, *command], stdin=subprocess.DEVNULL)
        yield children
    finally:
        for number in STOP_SIGNALS:  # A second Ctrl-C must not leave a child behind.
            signal.signal(number, signal.SIG_IGN)
        for child in children.values():
            child.terminate()
        for child in children.values():
            try:
                child.wait(timeout=10)
            except subprocess.TimeoutExpired:
                child.kill()


def wait(children: Children, until: Callable[[], bool]) -> None:
    while not until():
        for name, child in children.items():
            if child.poll() is not None:
                sys.exit(f"The {name} stopped with exit status {child.returncode}.")
        time.sleep(0.2)


if __name__ == "__main__":
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        main()
