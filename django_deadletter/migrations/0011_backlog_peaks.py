"""Add the samples of the backlog."""

from django.db import migrations, models

import django_deadletter.models.base


class Migration(migrations.Migration):
    dependencies = [
        ("django_deadletter", "0010_bulk_decisions"),
    ]

    operations = [
        migrations.CreateModel(
            name="BacklogPeak",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("seconds", models.IntegerField()),
                ("start", models.BigIntegerField()),
                ("expires_at", django_deadletter.models.base.InstantField()),
                ("by_task", models.JSONField(default=dict)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "constraints": [
                    models.UniqueConstraint(
                        fields=("seconds", "start"), name="deadletter_backlog_period"
                    )
                ],
            },
        ),
    ]
