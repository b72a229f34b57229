"""How long maintenance waits for a task's import, once another has hung."""

import sys
import threading

import pytest

from django_deadletter.maintenance import loading
from django_deadletter.policy.definitions import find_definition

may_go_on = threading.Event()

MODULE = f"""
from django_deadletter import task
from {__name__} import may_go_on

may_go_on.wait(%s)

@task(max_attempts=1)
def charge(): ...
"""


@pytest.fixture
def long_after_a_hang(tmp_path, monkeypatch):
    (tmp_path / "hung_module.py").write_text(MODULE % 30)
    (tmp_path / "slow_module.py").write_text(MODULE % 0.1)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(loading, "_SHORT_WAIT", 0.0)
    monkeypatch.setattr(loading, "_SHARED_FOR", 0.0)
    may_go_on.clear()
    with loading.without_hanging():
        monkeypatch.setattr(loading, "HANGS_AFTER", 0.0)
        find_definition("hung_module.refund")
        monkeypatch.setattr(loading, "HANGS_AFTER", 3600.0)
        yield
    may_go_on.set()
    for thread in threading.enumerate():
        if thread.name.startswith(("hung_module.", "slow_module.")):
            thread.join()
    del sys.modules["hung_module"], sys.modules["slow_module"]


def test_only_the_module_that_hangs_goes_without_its_wait(long_after_a_hang):
    # The reaper would otherwise give a lost job the default number of attempts.
    assert find_definition("slow_module.charge").policy.max_attempts["worker_lost"] == 1
    assert find_definition("hung_module.charge").policy.max_attempts["worker_lost"] > 1
