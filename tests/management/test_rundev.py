"""`rundev`, with a real site and a real worker."""

import os
import signal
import socket
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest
from django.conf import settings

from tests.support.ports import free_port
from tests.support.workers import (
    SHORT_LEASE,
    enqueue_by_name,
    is_alive,
    job_of,
    wait_for,
    wait_until,
)
from tests.testapp import worker_tasks

pytestmark = pytest.mark.sqlite  # The database makes no difference.


def get(port, path):
    """The page, or None while the site is down."""
    url = f"http://127.0.0.1:{port}{path}"
    with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()
    return None


def test_both_come_back_when_broken_code_is_mended_and_stop_on_sigterm(workers):
    app, port = workers.folder / "greeter", free_port()
    app.mkdir()
    (app / "models.py").write_text("WORD = 'one'\n")
    (app / "urls.py").write_text(
        "from django.http import HttpResponse\nfrom django.urls import path\n"
        "from .models import WORD\nurlpatterns = [path('', lambda request: HttpResponse(WORD))]\n"
    )
    (app / "tasks.py").write_text(
        "from django_deadletter import task\nfrom .models import WORD\n"
        "@task\ndef greet():\n    return WORD\n"
    )
    dev = workers.launch(
        *("rundev", f"127.0.0.1:{port}", "--insecure"),
        INSTALLED_APPS=[*settings.INSTALLED_APPS, "greeter"],
        ROOT_URLCONF="greeter.urls",
    )

    def both_say(word):
        wait_until(lambda: get(port, "/") == word)
        assert word in wait_for(enqueue_by_name("greeter.tasks.greet"), "succeeded").result

    both_say("one")
    assert "body" in get(port, "/static/admin/css/base.css")

    (app / "models.py").write_text("WORD = = 'two'\n")
    wait_until(lambda: "The worker starts again when you have mended that." in dev.log)
    assert "SyntaxError" in dev.log
    (app / "models.py").write_text("WORD = 'three'\n")
    both_say("three")

    everyone = dev.tree()
    dev.stop()
    wait_until(lambda: not any(map(is_alive, everyone)))


def test_a_port_in_use_stops_the_worker_too(workers):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        dev = workers.launch("rundev", taken.getsockname()[1])
        everyone = wait_until(lambda: len(pids := dev.tree()) > 2 and pids)
        assert dev.wait() == 1
    assert "That port is already in use" in dev.log
    assert "The site ended with status 1, so both stopped." in dev.log
    assert not any(map(is_alive, everyone))


def test_ctrl_c_stops_both_once_the_running_job_has_finished(workers):
    dev = workers.launch("rundev", port := free_port(), "--noreload", lease=SHORT_LEASE)
    job = worker_tasks.held.enqueue()
    workers.wait_for_marks("held")
    wait_until(lambda: get(port, "/admin/login/"))
    everyone = dev.tree()
    os.killpg(dev.process.pid, signal.SIGINT)
    wait_until(lambda: not get(port, "/admin/login/") and "Stopping." in dev.log)
    workers.wait_for_heartbeats(2)
    workers.release("held")
    assert dev.wait() == 0
    assert job_of(job).state == "succeeded"
    assert "Traceback" not in dev.log
    assert not any(map(is_alive, everyone))
