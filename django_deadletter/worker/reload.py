"""The `--reload` option, which drains and restarts the worker when the project's code changes."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from django.apps import apps
from django.utils import autoreload

from ..execution.logs import logger


class Watcher(autoreload.StatReloader):
    """Django's reloader, told about the tasks' modules, which only the children import."""

    def __init__(self, stop: Callable[[], None]) -> None:
        super().__init__()
        self.changed = False
        self._stop_worker = stop
        self.thread = threading.Thread(target=self.run_loop, daemon=True)

    def watched_files(self, include_globs: bool = True) -> Iterator[Path]:
        yield from super().watched_files(include_globs)
        homes = (Path(app.path) for app in apps.get_app_configs())
        for root in {Path.cwd(), *(home for home in homes if "site-packages" not in home.parts)}:
            yield from _sources(root)

    def notify_file_changed(self, path: object) -> None:
        if not self.changed:
            logger.info("%s changed, so the worker restarts.", path)
            self.changed = True
            self._stop_worker()


def _sources(root: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(root):
        if "pyvenv.cfg" in files:
            folders.clear()
        folders[:] = [name for name in folders if name.isidentifier() and name != "node_modules"]
        yield from (Path(folder, name) for name in files if name.endswith(".py"))


def restart() -> NoReturn:
    arguments = autoreload.get_child_arguments()
    sys.stdout.flush()
    os.execv(arguments[0], arguments)
