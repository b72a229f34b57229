"""Dead letters and replay for django-q2, Celery and streams, which all go through `delivery`."""
