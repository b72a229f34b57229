"""
Keeps the monkey-patching of gevent and eventlet out of a worker.

It turns threads into greenlets, so one job that blocks would stop the heartbeat and the other
slots. It also replaces the sockets through which we see whether an effect was performed.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import NoReturn

from django.core.management import CommandError

from ..execution.logs import logger

_ADVICE = (
    "Patch only in the processes that need it, such as in wsgi.py or with gunicorn's worker "
    "class, and use --threads for many jobs at once."
)


def keep_unpatched() -> None:
    """Refuse to start if either has patched this process, and let gevent patch no child."""
    if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_anything_patched():
        _refuse("gevent", "monkey.patch_all()")
    if (patcher := sys.modules.get("eventlet.patcher")) and patcher.already_patched:
        _refuse("eventlet", "eventlet.monkey_patch()")
    if find_spec("gevent"):
        import_module("gevent.events").subscribers.append(_prevent)


def _refuse(library: str, call: str) -> NoReturn:
    raise CommandError(
        f"{library} has patched the standard library in this process, and a worker needs real "
        f"threads and sockets. Look for `{call}` in manage.py, the settings and what your apps "
        f"import at start-up. {_ADVICE}"
    )


def _prevent(event: object) -> None:
    events = import_module("gevent.events")
    if isinstance(event, events.GeventWillPatchAllEvent):
        logger.warning("gevent was kept from patching this worker, so its greenlets will block.")
        raise events.DoNotPatch
    # `patch_socket()` and its like would ignore `DoNotPatch` and leave a module half patched.
    if isinstance(event, events.GeventWillPatchModuleEvent):
        raise RuntimeError(f"gevent may not patch {event.module_name} in a worker. {_ADVICE}")
