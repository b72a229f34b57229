"""What happens to a bridged job's data after it has died, whatever its source."""

from datetime import timedelta

from django.apps import apps
from django.db import connection
from django.utils import timezone

from django_deadletter.maintenance import services
from django_deadletter.models import DeadLetter, Job
from django_deadletter.payloads import encryption
from tests.support.letters import person, states, url

SECRET, NAME = "sesame-1234", "Wilhelmina"


def stored(decrypted=False):
    """All that our tables hold."""
    values = []
    with connection.cursor() as cursor:
        for model in apps.get_app_config("django_deadletter").get_models():
            cursor.execute(f"SELECT * FROM {model._meta.db_table}")
            values += [str(value) for row in cursor.fetchall() for value in row]
    opened = (encryption.decrypt(v) for v in values if decrypted and encryption.is_encrypted(v))
    return "\n".join([*values, *opened])


def export_rekey_erase_and_prune(deadletter, client, settings, fix_and_replay):
    """For two dead letters with a declared SECRET, of which the first also has NAME."""
    erased, _ = DeadLetter.objects.order_by("pk")
    exported = deadletter("export", "--format=jsonl")[1]
    assert NAME in exported and SECRET not in exported + stored()
    assert SECRET in stored(decrypted=True)

    settings.DEADLETTER = {**settings.DEADLETTER, "ENCRYPTION_KEYS": ["a new key " * 5]}
    assert deadletter("rekey")[0] == 0
    settings.SECRET_KEY = "the old one is gone"
    assert NAME in stored(decrypted=True)

    client.force_login(person("boss", "supervisors"))
    assert deadletter("erase", erased.job_id, "--yes", "--as=boss", "--reason=a request")[0] == 0
    assert NAME not in stored(decrypted=True)
    assert Job.objects.get(pk=erased.job_id).envelope is None
    for page in url("deadletter_change", erased.pk), url("job_change", erased.job_id):
        assert client.get(page).status_code == 200

    fix_and_replay()
    assert states(DeadLetter) == ["dismissed", "resolved"]
    assert SECRET not in stored(decrypted=True) and not Job.objects.exclude(envelope=None).exists()

    services.run_once()  # It finishes the replay, which would hold its dead letter.
    DeadLetter.objects.update(state_changed_at=timezone.now() - timedelta(days=91))
    assert deadletter("prune")[0] == 0
    assert not Job.objects.exists()
    assert client.get(url("deadletter_overview")).status_code == 200
