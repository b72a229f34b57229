"""An idle worker repeats one query, and that is enough to miss nothing."""

import pytest
from django.db import connection, transaction

from tests.support.workers import wait_for, wait_until
from tests.testapp import worker_tasks

EVERY_STATEMENT = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"file": {"class": "logging.FileHandler", "filename": "statements"}},
    "loggers": {"django.db.backends": {"level": "DEBUG", "handlers": ["file"]}},
}


@pytest.mark.postgres
def test_an_idle_worker_asks_nothing_else_and_finds_a_job_whose_notification_was_lost(workers):
    log = workers.folder / "statements"

    def statements():
        return log.read_text().split("; alias=default")[:-1] if log.exists() else []

    def is_the_idle_poll(statement):
        return "min(check_at)" in statement and "queued" in statement

    def is_found_by_the_idle_poll():
        wait_until(lambda: sum(map(is_the_idle_poll, statements()[-20:])) == 20)
        seen = len(statements())
        with transaction.atomic():
            result = worker_tasks.quick.enqueue()
            connection.run_on_commit.clear()
        wait_for(result, "succeeded")
        # The supervisor's own rare poll may come first, and begins with a peek.
        first = next(s for s in statements()[seen:] if "queued" in s and not is_the_idle_poll(s))
        return "picked" in first

    settings = {"DEBUG": True, "LOGGING": EVERY_STATEMENT, "deadletter": {"POLL_INTERVAL": 0.01}}
    workers.start("--processes", 1, lease=3600, **settings)
    assert any(is_found_by_the_idle_poll() for _ in range(10))
