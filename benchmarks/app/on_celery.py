"""The job, for Celery."""

import django
from celery import Celery
from django.conf import settings

# Celery imports this before it sets Django up, and the job needs its model.
django.setup()

from . import work  # noqa: E402

app = Celery("benchmark", broker=f"redis://127.0.0.1:{settings.REDIS_PORT}/0")
app.conf.update(settings.CELERY)
perform = app.task(name="perform")(work.perform)
