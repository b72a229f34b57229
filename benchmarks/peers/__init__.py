"""
The queues that are compared, ours included. Each module here is one, and has:

DISTRIBUTION          its name on PyPI
SETTINGS, CONNECTION  what it adds to Django's settings, and to the database's entry there
install(site)         makes its tables, and starts any server of its own
enqueue(kind, count)  stores jobs numbered from 0; it is called inside the site
start(site)           starts two worker processes
successes(site)       how many successes are committed, and when the last one was
"""

from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType

OURS = "deadletter"
NAMES = [module.name for module in iter_modules(__path__)]


def load(name: str) -> ModuleType:
    return import_module(f".{name}", __name__)
