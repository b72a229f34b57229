import json

import pytest
from django.conf import settings
from django.core.management import execute_from_command_line
from django.db import connections
from hypothesis import settings as hypothesis_settings

from tests.support.postgres import Cluster
from tests.support.redis import RedisServer

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    other = "sqlite" if settings.POSTGRES else "postgres"
    config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(other)])
    items[:] = [item for item in items if not item.get_closest_marker(other)]


@pytest.fixture(scope="session")
def cluster():
    """Each pytest process has its own, so a test may restart it."""
    with Cluster() as running:
        yield running


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request, tmp_path_factory):
    database = settings.DATABASES["default"]
    if settings.POSTGRES:
        database["PORT"] = request.getfixturevalue("cluster").port
    else:
        # A file, because worker processes share it.
        database["TEST"]["NAME"] = str(tmp_path_factory.mktemp("sqlite") / "db.sqlite3")
        database["OPTIONS"]["init_command"] = "PRAGMA synchronous = OFF"
        # SQLite's lock is not fair, so busy workers can keep a test out for the default 5 s.
        database["OPTIONS"]["timeout"] = 60


@pytest.fixture
def script(db):
    """What the scripted tasks do next."""
    from tests.testapp import tasks

    yield tasks.script
    tasks.script.clear()


@pytest.fixture
def policy(settings):
    """Set the project's policy, with no jitter unless it is asked for."""

    def set_policy(**options):
        settings.DEADLETTER = {"POLICY": {"jitter": 0, **options}}

    set_policy()
    return set_policy


@pytest.fixture
def deadletter(db, capsys, monkeypatch):
    """Run the command as a shell would. Returns its exit code and its output."""
    from tests.support.letters import person

    person()
    # The test's transaction has to outlive the command.
    monkeypatch.setattr(connections, "close_all", lambda: None)

    def run(*arguments):
        capsys.readouterr()
        code = 0
        try:
            execute_from_command_line(["manage.py", "deadletter", *map(str, arguments)])
        except SystemExit as exit:
            code = exit.code
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.fixture
def workers(transactional_db, tmp_path):
    from tests.support.workers import Fleet

    fleet = Fleet(tmp_path)
    yield fleet
    fleet.close()


@pytest.fixture
def redis_server():
    with RedisServer() as running:
        yield running


@pytest.fixture
def provider(db, settings):
    """The example shop's provider, on loopback."""
    from provider import API_KEY, Provider

    with Provider() as running:
        settings.PROVIDER_URL, settings.PROVIDER_API_KEY = running.url, API_KEY
        yield running


@pytest.fixture
def lead(db, client):
    """A supervisor, who is logged in."""
    from tests.support.letters import person

    client.force_login(user := person("lead", "supervisors"))
    return user


@pytest.fixture
def outside(db):
    """The provider that the tasks in tests/support/outages.py call."""
    from tests.support.outages import OUTSIDE

    OUTSIDE.reset()
    return OUTSIDE


@pytest.fixture
def declare(settings):
    """Set the options of those tasks, by their functions' names, and settings, by theirs."""

    def set_up(**given):
        tasks = {f"tests.support.outages.{name}": given[name] for name in given if name.islower()}
        ours = {name: value for name, value in given.items() if name.isupper()}
        settings.DEADLETTER = {"OVERRIDES": tasks, **ours}

    return set_up


@pytest.fixture
def flow(db):
    """A decorator that makes a function the body of the task of its name in support/flows.py."""
    from tests.support import flows

    def use(body):
        flows.BODIES[body.__name__] = body
        return getattr(flows, body.__name__)

    yield use
    flows.BODIES.clear()
