"""Add the table of decisions that the workers carry out, and the state of a replay meanwhile."""

import django.db.models.deletion
from django.db import migrations, models

import django_deadletter.models.base


class Migration(migrations.Migration):
    dependencies = [
        ("django_deadletter", "0009_search_indexes"),
    ]

    operations = [
        migrations.CreateModel(
            name="BulkDecision",
            fields=[
                (
                    "event",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="django_deadletter.auditevent",
                    ),
                ),
                ("finished_at", django_deadletter.models.base.InstantField(null=True)),
                ("replay_id", models.BigIntegerField(null=True)),
                ("total", models.IntegerField()),
                ("reached", models.IntegerField(db_default=0)),
                ("done", models.IntegerField(db_default=0)),
                ("tasks", models.JSONField(default=dict)),
                ("left_out", models.JSONField(default=dict)),
                ("choices", models.JSONField(default=dict)),
                ("selection", models.TextField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.AlterField(
            model_name="replay",
            name="state",
            field=models.CharField(
                choices=[
                    ("preparing", "Being prepared"),
                    ("awaiting_approval", "Awaiting approval"),
                    ("running", "Running"),
                    ("paused", "Paused"),
                    ("halted", "Halted"),
                    ("finished", "Finished"),
                    ("cancelled", "Cancelled"),
                ],
                db_default="running",
                max_length=24,
                verbose_name="state",
            ),
        ),
    ]
