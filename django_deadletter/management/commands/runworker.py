"""`manage.py runworker`, which starts a worker."""

import logging
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from ...client import middleware
from ...client.context import job_here
from ...core.process_one import exit_on_sigterm
from ...monitoring import checks
from ...store import db
from ...store.connections.limits import DEFAULT_BOUND


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise ArgumentTypeError(f"expected a number of seconds, got {text!r}")
    return float(text)


class Command(BaseCommand):
    help = "Run jobs, and the maintenance that retries, reaps and replays them."
    # Only our own checks run. The others import every view, and a broken one should not stop the
    # jobs.
    requires_system_checks = [checks.TAG]

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--processes", type=_count, default=2, help="Children that run jobs (default: 2).")
        add("--threads", type=_count, default=1, help="Jobs at once in each child (default: 1).")
        add(
            "--connections",
            metavar="N",
            type=_count,
            help="PostgreSQL connections that all handlers together may have open (default: "
            f"{DEFAULT_BOUND}, or fewer if the server's limit is low).",
        )
        add("--queues", default="", help="Queues to serve, with commas between (default: all).")
        add(
            "--grace",
            type=_seconds,
            default=25.0,
            help="Seconds that running jobs get to finish after SIGTERM (default: 25).",
        )
        add("--burst", action="store_true", help="Exit when nothing runs or could run now.")
        add("--alive-file", metavar="PATH", help="A file to keep touching, for a liveness probe.")
        add("--reload", action="store_true", help="Restart when code changes. For development.")

    def handle(self, *args: Any, **options: Any) -> None:
        exit_on_sigterm()  # A script may have used `call_command`.
        refuse_what_cannot_work()
        _check_alive_file(options["alive_file"])
        if (options["connections"] or options["processes"]) < options["processes"]:
            raise CommandError("--connections cannot be less than --processes: each needs one.")
        # These need a POSIX system even to be imported.
        from ...worker import memory, reload
        from ...worker.options import Options
        from ...worker.supervisor import Supervisor

        if problem := memory.problem_with_cap():
            raise CommandError(problem)
        queues = tuple(filter(None, map(str.strip, options["queues"].split(","))))
        for warning in checks.unknown_queues(queues):
            self.stderr.write(warning)
        _show_the_log(options["verbosity"])
        middleware.enter_worker()
        supervisor = Supervisor(
            Options(
                options["processes"],
                options["threads"],
                queues,
                options["grace"],
                options["burst"],
                options["alive_file"],
                options["connections"],
            )
        )
        watcher = reload.Watcher(supervisor.stop)
        try:
            supervisor.run(watcher.thread if options["reload"] else None)
        except ChildProcessError as error:
            raise CommandError(str(error)) from error
        if watcher.changed and not supervisor.signalled_at:
            reload.restart()


def refuse_what_cannot_work() -> None:
    if not hasattr(os, "fork"):
        raise CommandError("The worker needs Linux or macOS. On Windows, run it in WSL.")
    connection = db.connection()
    if connection.vendor == "sqlite" and connection.is_in_memory_db():
        raise CommandError("The worker's processes cannot share an in-memory SQLite database.")
    if connection.in_atomic_block:
        raise CommandError("The worker cannot start inside a transaction, such as a TestCase's.")


def _check_alive_file(path: str | None) -> None:
    try:
        if path:
            Path(path).touch()
    except OSError as error:
        raise CommandError(f"--alive-file cannot be written: {error}") from error


class _JobFormatter(logging.Formatter):
    """Says which job has logged a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        job = job_here()
        whose = f"Job {job.id}, attempt {job.attempt}: " if job else ""
        return f"{self.formatTime(record)} {record.levelname} {whose}{record.message}"


def _show_the_log(verbosity: int) -> None:
    """Send the log to stderr, unless the project's LOGGING already sends it somewhere."""
    logger = logging.getLogger("django_deadletter")
    if not logger.hasHandlers():
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)
    if logging.lastResort:  # Python prints with it the warnings that no handler takes.
        logging.lastResort.setFormatter(_JobFormatter())
    if verbosity != 1:
        logger.setLevel(logging.DEBUG if verbosity else logging.WARNING)
