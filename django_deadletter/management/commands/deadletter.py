"""`manage.py deadletter`, which runs one of the modules in `subcommands`."""

import os
from argparse import SUPPRESS, Namespace
from collections.abc import Iterable
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from django.core.exceptions import PermissionDenied
from django.core.management import BaseCommand, CommandError, CommandParser
from django.db import OperationalError

from ...core.text import one_line
from ...monitoring import checks
from ...monitoring.inspection.export import strict_json
from ...policy.recognise import recognise
from ...services import auditing
from ...services.exceptions import Refused
from ...store import submissions
from .. import subcommands
from ..subcommands import Exit, Report

# Each module there is a subcommand, but for the shared ones whose names start with "_".
SUBCOMMANDS = {
    name.replace("_", "-"): import_module(f"{subcommands.__name__}.{name}")
    for _, name, _ in iter_modules(subcommands.__path__)
    if not name.startswith("_")
}


class Command(BaseCommand):
    help = "Look after jobs and dead letters."
    # Only our own checks run. The others load every task and view, and a broken one must not lock
    # the operator out.
    requires_system_checks = [checks.TAG]

    def add_arguments(self, parser: CommandParser) -> None:
        subparsers = parser.add_subparsers(dest="subcommand", required=True)
        for name, module in SUBCOMMANDS.items():
            sub = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
            module.add_arguments(sub)
            sub.add_argument("--json", action="store_true", help="print one JSON object")
            # People put Django's own options last, where only the subcommand's parser sees them.
            hidden: dict[str, Any] = {"default": SUPPRESS, "help": SUPPRESS}
            sub.add_argument("--settings", **hidden)
            sub.add_argument("--pythonpath", **hidden)
            sub.add_argument("-v", "--verbosity", type=int, **hidden)
            for flag in ("--traceback", "--no-color", "--skip-checks"):
                sub.add_argument(flag, action="store_true", **hidden)

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            report = self._run(Namespace(**options))
        except (Refused, CommandError, PermissionDenied) as error:
            code = Exit(getattr(error, "returncode", Exit.REFUSED))
            report = Report({"error": str(error)}, [], code, str(error))
        except OperationalError as error:
            if (known := recognise(error)) is None or known.reason != "database_locked":
                raise
            problem = "The database is busy with another write. Try again when that has ended."
            report = Report({"error": problem}, [], Exit.REFUSED, problem)
        if report.stream is not None:
            # A stream is a file's content, so the locale must not choose its encoding.
            if reconfigure := getattr(self.stdout, "reconfigure", None):
                reconfigure(encoding="utf-8")
            self._write(report.stream)
        elif options["json"]:
            self._write([strict_json(report.data), "\n"])
        else:
            self._write(f"{one_line(line, 500)}\n" for line in report.lines)
        if report.exit:
            raise CommandError(one_line(report.problem, 500), returncode=int(report.exit))

    def _run(self, options: Namespace) -> Report:
        """Run the subcommand, and warn if the audit log has masked part of its reason."""
        with submissions.noting_first_entry() as submission:
            report: Report = SUBCOMMANDS[options.subcommand].run(options)
        typed = getattr(options, "reason", "")
        stored = submission.event.reason if submission.event else ""
        if typed and (warning := auditing.masking(typed, stored)):
            self.stderr.write(one_line(warning, 500))
        return report

    def _write(self, stream: Iterable[str]) -> None:
        try:
            for text in stream:
                self.stdout.write(text, ending="")
            self.stdout.flush()
        except BrokenPipeError:
            # The reader, such as `head`, has enough. Python would flush again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stdout.fileno())
