"""The example project, run for real."""

import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.support.workers import wait_until

pytestmark = pytest.mark.sqlite

EXAMPLE = Path(__file__).parent.parent / "example_project"


class Demo:
    def __init__(self, folder, port):
        self.folder = folder
        self.env = os.environ | {
            "DJANGO_SETTINGS_MODULE": "config.settings",
            "OUTAGE_SECONDS": "0",
            "PORT": str(port),
            "SHOP_DATA": str(folder),
            "SHOP_POSTGRES": "",
        }

    def run(self, script, *args):
        command = [sys.executable, EXAMPLE / script, *args]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=60)

    @contextmanager
    def running(self):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, EXAMPLE / "demo.py"],
                env=self.env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            print((self.folder / "log").read_text())

    def printed(self, pattern):
        def search():
            assert self.process.poll() is None, "the demo stopped"
            return re.search(pattern, (self.folder / "log").read_text())

        return wait_until(search)

    def rows(self, sql):
        with closing(sqlite3.connect(self.folder / "db.sqlite3", timeout=60)) as database:
            return database.execute(sql).fetchall()


@pytest.fixture
def demo(tmp_path):
    """Its preferred port is always busy."""
    with socket.create_server(("127.0.0.1", 0)) as busy:
        yield Demo(tmp_path, busy.getsockname()[1])


def new_browser():
    return httpx.Client(follow_redirects=True, trust_env=False, timeout=60)


def submit(browser, url, **fields):
    browser.get(url)
    return browser.post(url, data={"csrfmiddlewaretoken": browser.cookies["csrftoken"], **fields})


def test_the_demos_jobs_really_die_in_eight_ways_and_its_replays_halt_and_succeed(demo):
    with demo.running(), new_browser() as browser:
        demo.printed("is still down")
        letters = demo.rows("SELECT category, reason, task FROM django_deadletter_deadletter")
        assert {category for category, _, _ in letters} == {
            *["transient", "throttled", "invalid_input"],
            *["unauthorized", "worker_lost", "timeout", "effect_in_doubt", "wait_expired"],
        }
        assert set(letters) >= {
            ("transient", "http_503", "shop.tasks.send_welcome_email"),
            ("throttled", "http_429", "shop.tasks.send_welcome_email"),
            ("invalid_input", "invalid_recipient", "shop.tasks.send_welcome_email"),
            ("unauthorized", "http_401", "shop.tasks.pay_order"),
        }

        orders = dict(demo.rows("SELECT email, status FROM shop_order"))
        assert orders["customer@flaky.example"] == "paid" != orders["buyer@outage.example"]
        assert "charged once" in (demo.folder / "log").read_text()
        demo.printed("got its webhook, and is shipped")
        demo.printed("The billing is waiting, with 1 of its bills dead")

        tagged = """SELECT DISTINCT task FROM django_deadletter_job WHERE id IN (
            SELECT job_id FROM django_deadletter_tag WHERE name GLOB 'order:*') ORDER BY task"""
        assert [task.removeprefix("shop.tasks.") for (task,) in demo.rows(tagged)] == [
            "shop.flows.fulfil_order",
            "archive_invoice",
            "pay_order",
            "refund_order",
        ]
        assert demo.rows("SELECT task FROM django_deadletter_schedule") == [
            ("shop.tasks.add_up_takings",)
        ]

        def decide(command):
            decision = "--as supervisor --reason testing"
            done = demo.run("manage.py", "deadletter", *command.split(), *decision.split())
            assert done.returncode == 0, done.stderr

        def replays():
            return demo.rows("SELECT state FROM django_deadletter_replay ORDER BY id")

        welcomes = "--task shop.tasks.send_welcome_email --category transient"
        decide(f"replay {welcomes} --now --yes")
        wait_until(lambda: replays() == [("awaiting_approval",), ("halted",)])
        assert "healthy again" in submit(browser, demo.printed(r"Shop +(\S+)")[1], mend="").text
        ((late,),) = demo.rows("SELECT id FROM shop_order WHERE status = 'settling'")
        token = {"csrfmiddlewaretoken": browser.cookies["csrftoken"]}
        webhook = demo.printed(r"Shop +(\S+)")[1] + f"webhook/{late}/"
        assert f"Order {late} has settled" in browser.post(webhook, data=token).text
        decide("replays approve 1")
        decide("replays resume 2")
        decide("replay --all --force --now --yes")
        left = "SELECT category, state FROM django_deadletter_deadletter WHERE state != 'resolved'"
        hopeless = [("effect_in_doubt", "open"), ("invalid_input", "open")]
        wait_until(lambda: sorted(demo.rows(left)) == hopeless)

        billing = "SELECT state FROM django_deadletter_job WHERE task GLOB '*bill_everyone'"
        wait_until(lambda: demo.rows(billing) == [("succeeded",)])
        demo.printed("40 readers got 40 mails, and 0 of its jobs died")
        counts = browser.get(demo.printed(r"Provider +(\S+)")[1]).json()
        paid = demo.rows("SELECT id FROM shop_order WHERE status IN ('paid', 'shipped')")
        assert counts["done"]["charges"] == len(paid) == 10
        assert (counts["done"]["parcels"], counts["recipients"]["finance@example.com"]) == (2, 1)
        assert counts["done"]["refunds"] == 1
        assert counts["recipients"]["customer1@outage.example"] == 1
        assert counts["recipients"]["customer@slow.example"] == 1


def test_the_demo_takes_orders_and_every_login_sees_the_dead_letters(demo):
    with demo.running(), new_browser() as browser:
        order = {"order": "", "order-email": "new@example.com", "order-card_token": "tok_visa"}
        assert "new@example.com" in submit(browser, demo.printed(r"Shop +(\S+)")[1], **order).text
        status = "SELECT status FROM shop_order WHERE email = 'new@example.com'"
        wait_until(lambda: demo.rows(status) == [("paid",)])

        export = submit(browser, demo.printed(r"Shop +(\S+)")[1], export="").url
        wait_until(lambda: "<progress" in browser.get(export).text)

        admin = demo.printed(r"Admin +(\S+)")[1]
        for username in ["admin", "viewer", "operator", "supervisor"]:
            browser.cookies.clear()
            page = submit(browser, browser.get(admin).url, username=username, password="demo")
            assert (page.status_code, page.url.path) == (200, httpx.URL(admin).path)
        assert browser.get(page.url.join("/static/django_deadletter/console.css")).is_success


def test_the_demo_runs_once_at_a_time_stops_cleanly_and_starts_again(demo):
    for stop in [signal.SIGTERM, signal.SIGINT]:
        with demo.running():
            demo.printed("Logins")
            assert "already running" in demo.run("demo.py").stderr
            demo.process.send_signal(stop)
            assert demo.process.wait(30) == 0
            wait_until(lambda: group_is_gone(demo.process.pid))


def group_is_gone(group):
    # A zombie has stopped, although a container may have no init to collect it.
    table = subprocess.check_output(["ps", "-A", "-o", "pgid=,stat="], text=True)
    return not re.search(rf"^\s*{group}\s+[^Z\s]", table, re.MULTILINE)
