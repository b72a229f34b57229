"""Add the table of lost workers."""

import django.db.models.functions.datetime
from django.db import migrations, models

import django_deadletter.models.base


class Migration(migrations.Migration):
    dependencies = [
        ("django_deadletter", "0003_plain_names"),
    ]

    operations = [
        migrations.CreateModel(
            name="LostWorker",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.TextField()),
                ("code_version", models.TextField()),
                ("started_at", django_deadletter.models.base.InstantField()),
                ("heartbeat_at", django_deadletter.models.base.InstantField()),
                (
                    "reaped_at",
                    django_deadletter.models.base.InstantField(
                        db_default=django.db.models.functions.datetime.Now()
                    ),
                ),
                ("jobs", models.JSONField(default=list)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
    ]
