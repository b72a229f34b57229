"""
Run the shop, its provider and a worker until Ctrl-C.

PORT is the site's preferred port, and OUTAGE_SECONDS is how long the newsletter's provider is down.
"""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import django
from django.conf import settings
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.management import call_command
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application
from provider import Provider

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
T = TypeVar("T")


def main() -> None:
    # Not setdefault: the demo must never make its logins in another project's database.
    os.environ["DJANGO_SETTINGS_MODULE"] = "config.settings"
    django.setup()
    from shop import staging

    from django_deadletter.models import DeadLetter, Job

    with only_demo(), bound(Provider, 8001) as provider:
        settings.PROVIDER_URL = provider.url
        call_command("migrate", verbosity=0)
        staging.create_logins()
        staging.start_incidents(provider)
        unfinished = Job.objects.filter(finished_at=None, pk__lte=Job.objects.latest("pk").pk)
        staging.start_flows()
        newsletters = staging.start_outage(provider)
        outage_ends = time.monotonic() + float(os.environ.get("OUTAGE_SECONDS", 90))

        with (
            site(int(os.environ.get("PORT", 8000))) as address,
            worker(provider, "--processes", "3", "--grace", "2") as process,
        ):
            banner = f"""
    Shop      {address}/
    Admin     {address}/admin/django_deadletter/overview/
    Metrics   {address}/metrics
    Provider  {provider.url}/counts
    Logins    {", ".join(staging.LOGINS)} (password: {staging.PASSWORD})
"""
            print(f"{banner}\nThe provider is having a bad day. Watch the jobs fail.\n", flush=True)

            wait(process, until=lambda: not unfinished.exists() and staging.flows_are_at_rest())
            staging.ask_for_approval()
            count = DeadLetter.objects.filter(state="open").count()
            # Once more, because the worker's log has pushed it off the screen.
            print(f"{banner}\n{staging.story_of_the_flaky_order(provider)}")
            print(staging.story_of_the_flows())
            print(f"{count} dead letters are open, and the provider is still down.")
            print("The shop's page lists things to try. Ctrl-C stops everything.\n", flush=True)

            print("The overview shows the newsletter's outage. It needs nobody.\n", flush=True)
            wait(process, until=lambda: time.monotonic() > outage_ends)
            staging.end_outage(provider)
            unsent = Job.objects.filter(pk__in=newsletters, finished_at=None)
            wait(process, until=lambda: not unsent.exists())
            print(f"\n{staging.story_of_the_outage(provider, newsletters)}\n", flush=True)
            wait(process, until=lambda: False)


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


def bound(server: Callable[[int], T], preferred: int) -> T:
    """Binding is the test of a port: one that was only seen to be free may be gone by then."""
    try:
        return server(preferred)
    except OSError:
        return server(0)


@contextmanager
def site(preferred_port: int) -> Iterator[str]:
    """The server of `runserver`, in a thread. Yields its address."""
    server = bound(
        lambda port: ThreadedWSGIServer(("127.0.0.1", port), WSGIRequestHandler), preferred_port
    )
    server.set_app(StaticFilesHandler(get_wsgi_application()))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def worker(provider: Provider, *flags: str) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("manage.py"), "runworker", *flags],
        env={**os.environ, "SHOP_PROVIDER_URL": provider.url},
        stdin=subprocess.DEVNULL,
    )
    try:
        yield process
    finally:
        for number in STOP_SIGNALS:  # A second Ctrl-C must not leave it behind.
            signal.signal(number, signal.SIG_IGN)
        process.terminate()
        try:
            process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            process.kill()


def wait(process: subprocess.Popen[bytes], until: Callable[[], bool]) -> None:
    while not until():
        if process.poll() is not None:
            sys.exit(f"The worker stopped with exit status {process.returncode}.")
        time.sleep(0.2)


if __name__ == "__main__":
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        main()
