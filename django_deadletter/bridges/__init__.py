"""Dead letters and replay for django-q2, Celery and streams. `delivery` is what they share."""
