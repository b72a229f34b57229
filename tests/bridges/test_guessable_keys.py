"""A message whose key is made from a guessable secret never runs without that key."""

from django_deadletter.bridges.streams import consume
from django_deadletter.models import DeadLetter, Job
from tests.bridges.stream_tasks import calls, handle
from tests.bridges.test_core import broker, deliver, delivery  # noqa: F401
from tests.bridges.test_core import calls as their_calls


def test_another_queues_message_dies_unrun_with_no_digest(broker, settings):  # noqa: F811
    policy = {"secret_args": ["pin"], "idempotency_key": "{pin}"}
    settings.DEADLETTER = {"OVERRIDES": {"their-task": policy}}
    deliver(delivery(pin="482913"))
    assert (their_calls, Job.objects.get().key_digest) == ([], "")
    assert "can be guessed" in DeadLetter.objects.get().last_error.message


def test_a_streams_message_is_parked_with_no_digest(db, settings):
    policy = {"secret_args": ["key"], "ordering_key": "{key}"}
    settings.DEADLETTER = {"OVERRIDES": {handle.module_path: policy}}
    consume(handle, {"key": "482913"}, source="guessable", offset=1)
    assert (calls, Job.objects.get().order_digest) == ([], "")
    assert "can be guessed" in DeadLetter.objects.get().job.history.get().message
