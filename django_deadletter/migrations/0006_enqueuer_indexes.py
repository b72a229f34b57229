"""Index jobs by what enqueued them."""

from django.db import migrations, models

from ._operations import AddIndexWithoutLock


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("django_deadletter", "0005_logs_and_enqueuers")]

    operations = [
        AddIndexWithoutLock(
            "Job",
            models.Index(
                name="deadletter_job_parent",
                fields=["parent"],
                condition=models.Q(parent__isnull=False),
            ),
        ),
        AddIndexWithoutLock(
            "Job",
            models.Index(
                name="deadletter_job_request",
                fields=["request_id"],
                condition=models.Q(request_id__isnull=False),
            ),
        ),
    ]
