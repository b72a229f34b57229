"""Add the table of jobs' progress."""

from django.db import migrations, models

import django_deadletter.models.base


class Migration(migrations.Migration):
    dependencies = [
        ("django_deadletter", "0015_wait_indexes"),
    ]

    operations = [
        migrations.CreateModel(
            name="JobProgress",
            fields=[
                ("job_id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("done", models.FloatField()),
                ("total", models.FloatField(null=True)),
                ("note", models.TextField()),
                ("written_at", django_deadletter.models.base.InstantField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
    ]
