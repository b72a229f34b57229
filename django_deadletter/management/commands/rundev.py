"""`manage.py rundev`, which runs the development server and a worker together."""

import sys
from collections.abc import Sequence
from typing import Any

from django.core.management import get_commands, load_command_class
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.utils import autoreload

from ...monitoring import checks
from .runworker import refuse_what_cannot_work


class Command(BaseCommand):
    help = "Run the development server and a worker, which both restart when code changes."
    # The two programs run their own checks.
    requires_system_checks = []
    _typed: Sequence[str] | None = None

    def add_arguments(self, parser: CommandParser) -> None:
        # The project's own `runserver` may be that of staticfiles, WhiteNoise or Daphne.
        load_command_class(get_commands()["runserver"], "runserver").add_arguments(parser)
        parser.add_argument("--skip-checks", action="store_true", help="Skip system checks.")

    def run_from_argv(self, argv: list[str]) -> None:
        self._typed = argv[2:]
        super().run_from_argv(argv)

    def handle(self, *args: Any, **options: Any) -> None:
        if self._typed is None:
            raise CommandError("rundev runs only from the command line.")
        refuse_what_cannot_work()
        from ...worker.development import Development  # It needs a POSIX system to be imported.

        started = autoreload.get_child_arguments()
        manage = started[: len(started) - len(sys.argv[1:])]
        # `--settings` reaches them through the environment.
        path = ["--pythonpath", options["pythonpath"]] if options["pythonpath"] else []
        worker = [*manage, "deadletter", "worker", *path, "-v", str(options["verbosity"])]
        development = Development(
            check=[*manage, "check", "--tag", checks.TAG, *path],
            reloads=options.get("use_reloader", True),
            say=self._say,
        )
        ended = development.run(
            site=[*manage, "runserver", *self._typed],
            worker=worker + ["--skip-checks"] * options["skip_checks"],
        )
        if ended:
            status = ended.process.returncode
            raise CommandError(f"The {ended.name} ended with status {status}, so both stopped.")

    def _say(self, line: str) -> None:
        self.stdout.write(line)
        self.stdout.flush()
