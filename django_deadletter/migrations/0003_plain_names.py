"""Rename two internal models. Their tables keep their names, so no SQL runs."""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("django_deadletter", "0002_never_twice")]

    operations = [
        migrations.AlterModelTable("Tally", "django_deadletter_tally"),
        migrations.RenameModel("Tally", "CounterBatch"),
        migrations.AlterModelTable("Delivery", "django_deadletter_delivery"),
        migrations.RenameModel("Delivery", "AlertDelivery"),
    ]
