"""Real workers in projects that log through a queue, or that use gevent or eventlet."""

import sys
from importlib.util import find_spec

import pytest

from django_deadletter.models import Job
from tests.support.workers import enqueue_by_name, job_of, wait_until
from tests.testapp import worker_tasks

STARTED_BY_HAND = """
import logging, logging.handlers, multiprocessing, queue

records = {}
logging.root.addHandler(logging.handlers.QueueHandler(records))
logging.handlers.QueueListener(records, logging.FileHandler("project.log")).start()
"""
MADE_BY_DICT_CONFIG = """
import logging.config

logging.config.dictConfig({
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {
        "file": {"class": "logging.FileHandler", "filename": "project.log"},
        "queue": {"class": "logging.handlers.QueueHandler", "handlers": ["file"]},
    },
    "root": {"handlers": ["queue"]},
})
logging.getHandlerByName("queue").listener.start()
"""
TALKS = """
import logging
from django_deadletter import task

@task
def talks():
    for number in range(500):
        logging.getLogger("shop").warning("Line %d of the handler", number)
    raise ValueError
"""
PATCH = "from gevent import monkey; monkey.patch_all()\n"
# This is the record that `eventlet.monkey_patch()` keeps.
AS_IF_EVENTLET_HAD_PATCHED = """
import sys, types
sys.modules["eventlet.patcher"] = types.SimpleNamespace(already_patched={"thread": True})
"""
QUERIES = """
import time
import gevent
from django_deadletter import task
from django_deadletter.models import Job
from tests.testapp.worker_tasks import mark

@task(max_attempts=1)
def queries():
    mark("ran", jobs=Job.objects.count())
    gevent.spawn(time.sleep, 0.01).get()
"""

needs_gevent = pytest.mark.skipif(not find_spec("gevent"), reason="gevent is not installed")


def settings_with(workers, source):
    """The environment for a worker whose settings run this source."""
    usual = "from tests.support.worker_settings import *\n"
    (workers.folder / "own_settings.py").write_text(f"{source}\n{usual}")
    return {"DJANGO_SETTINGS_MODULE": "own_settings"}


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(STARTED_BY_HAND.format("queue.Queue()"), id="by hand"),
        pytest.param(STARTED_BY_HAND.format("multiprocessing.Queue()"), id="between processes"),
        pytest.param(
            MADE_BY_DICT_CONFIG,
            id="dictConfig",
            marks=pytest.mark.skipif(sys.version_info < (3, 12), reason="new in Python 3.12"),
        ),
    ],
)
def test_a_queue_listener_gets_the_lines_of_handlers_and_alerts_once(workers, source):
    (workers.folder / "talking.py").write_text(TALKS)
    enqueue_by_name("talking.talks")
    source += 'LOGGING_CONFIG = None\nlogging.warning("From the settings")'
    worker = workers.start("--processes", 1, env=settings_with(workers, source))

    log = workers.folder / "project.log"
    wait_until(lambda: log.exists() and "Alert" in log.read_text())
    worker.stop()
    lines = log.read_text().splitlines()
    handlers = [line for line in lines if line.endswith("of the handler")]
    assert handlers == [f"Line {number} of the handler" for number in range(500)]
    assert lines.count("From the settings") == 1


@needs_gevent
def test_jobs_run_once_although_their_module_asks_gevent_to_patch(workers):
    (workers.folder / "green.py").write_text(PATCH + QUERIES)
    results = [enqueue_by_name("green.queries") for _ in range(6)]
    worker = workers.burst("--threads", 3, deadletter={"TASK_MODULES": ["green"]})

    assert [job_of(result).state for result in results] == ["succeeded"] * 6
    assert len(workers.marks("ran")) == 6
    assert "gevent was kept from patching" in worker.log and "Traceback" not in worker.log


@needs_gevent
def test_a_worker_that_gevent_has_patched_refuses_to_start(workers):
    worker_tasks.queries.enqueue()
    (workers.folder / "sitecustomize.py").write_text(PATCH)  # As early as manage.py would.
    worker = workers.start("--burst", "--threads", 3)

    assert worker.wait() == 1
    assert "gevent has patched" in worker.log and "Traceback" not in worker.log
    assert list(Job.objects.values_list("state", "attempts")) == [("queued", 0)]


def test_a_worker_that_eventlet_has_patched_refuses_to_start(workers):
    worker_tasks.queries.enqueue()
    (workers.folder / "sitecustomize.py").write_text(AS_IF_EVENTLET_HAD_PATCHED)
    worker = workers.start("--burst")

    assert worker.wait() == 1
    assert "eventlet has patched" in worker.log and "Traceback" not in worker.log
    assert list(Job.objects.values_list("state", "attempts")) == [("queued", 0)]


@needs_gevent
@pytest.mark.parametrize("part", ["thread", "socket"])
def test_a_module_that_patches_one_part_is_refused_and_harms_no_other_job(workers, part):
    (workers.folder / "green.py").write_text(PATCH.replace("all", part) + QUERIES)
    refused, other = enqueue_by_name("green.queries"), worker_tasks.queries.enqueue()
    worker = workers.burst("--processes", 1)

    assert (job_of(refused).state, job_of(other).state) == ("scheduled", "succeeded")
    assert "gevent may not patch" in worker.log and not workers.marks("ran")


@pytest.mark.parametrize(("level", "shows_successes"), [("DEBUG", True), ("WARNING", False)])
def test_a_level_that_the_project_gives_our_logger_is_kept(workers, level, shows_successes):
    worker_tasks.queries.enqueue()
    loggers = {"django_deadletter": {"level": level}}
    log = workers.burst(LOGGING={"version": 1, "loggers": loggers}).log
    assert ("succeeded" in log, "started" in log) == (shows_successes, shows_successes)
