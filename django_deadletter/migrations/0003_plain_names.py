"""Rename two internal models and reword a label. The tables keep their names, so no SQL runs."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_deadletter", "0002_never_twice")]

    operations = [
        migrations.AlterModelTable("Tally", "django_deadletter_tally"),
        migrations.RenameModel("Tally", "CounterBatch"),
        migrations.AlterModelTable("Delivery", "django_deadletter_delivery"),
        migrations.RenameModel("Delivery", "AlertDelivery"),
        migrations.AlterField(
            "Attempt",
            "outcome",
            models.CharField(
                choices=[
                    ("retried", "Retried"),
                    ("suspect", "Lost with other jobs, not counted"),
                    ("skipped", "Given up (best effort)"),
                    ("cancelled", "Cancelled"),
                    ("dead", "Dead"),
                ],
                max_length=16,
                verbose_name="outcome",
            ),
        ),
    ]
