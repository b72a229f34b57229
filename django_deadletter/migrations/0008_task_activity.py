"""Add the history of each task's counters."""

import django.db.models.functions.datetime
from django.db import migrations, models

import django_deadletter.models.base


class Migration(migrations.Migration):
    dependencies = [
        ("django_deadletter", "0007_effect_tags"),
    ]

    operations = [
        # The default comes second, so that the totals so far are not dated today.
        migrations.AddField(
            model_name="counterbatch",
            name="added_at",
            field=django_deadletter.models.base.InstantField(null=True),
        ),
        migrations.AlterField(
            model_name="counterbatch",
            name="added_at",
            field=django_deadletter.models.base.InstantField(
                db_default=django.db.models.functions.datetime.Now(), null=True
            ),
        ),
        migrations.CreateModel(
            name="TaskActivity",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("seconds", models.IntegerField()),
                ("start", models.BigIntegerField()),
                ("task", models.TextField()),
                ("expires_at", django_deadletter.models.base.InstantField()),
                ("succeeded", models.BigIntegerField(default=0)),
                ("skipped", models.BigIntegerField(default=0)),
                ("failed", models.BigIntegerField(default=0)),
                ("dead", models.BigIntegerField(default=0)),
                ("waits", models.TextField(default="{}")),
                ("runs", models.TextField(default="{}")),
            ],
            options={
                "verbose_name": "task",
                "verbose_name_plural": "tasks",
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["expires_at"], name="deadletter_activity_expiry")],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("seconds", "start", "task"), name="deadletter_activity_period"
                    )
                ],
            },
        ),
    ]
