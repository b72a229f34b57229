"""
The queues that are compared, ours included. Each module here is one, and says how it was tuned.
It is imported outside the queue's environment too, so only its functions import the queue.

REQUIREMENTS               what pip installs for it, at the versions in ../versions.txt
SETTINGS, CONNECTION       what it adds to Django's settings, and to the database's entry there
JOBS                       for each kind that it is measured with, how many it drains in seconds
BULK                       how many jobs to enqueue in one call, or 0 if it has no such call
start(site, kind)          starts two worker processes, tuned for that kind of job
stored(site)               how many jobs are stored, before any worker has run
successes(site)            how many successes are committed, and when the last one was

These are called inside the site:

enqueue_one(kind, number)  stores one job
enqueue(kind, count)       stores jobs numbered from 0, in its fastest way

And only where they are needed: create_tables(), beyond migrations; serve(site), which starts a
server of its own; commands(site), which is how many that server has been sent; steps_done(site),
which is how many steps of "protected" jobs are recorded. A queue that is not measured with "noop"
jobs needs no BULK, stored or enqueue_one.
"""

from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType

OURS = "deadletter"
NAMES = [module.name.replace("_", "-") for module in iter_modules(__path__)]
# A job of the kind "sleep" waits this many seconds, and each process gets this many threads for it.
SLEEP = 0.05
THREADS = 25
# The kinds of job that insert a row, and the number of keys for each kind that is ordered.
INSERTING = {"insert", "atomic"}
ORDERING_KEYS = {"ordered": 50, "serial": 1}


def load(name: str) -> ModuleType:
    return import_module(f".{name.replace('-', '_')}", __name__)
