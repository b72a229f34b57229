"""Dead letters and replay for Celery. Adding this app to INSTALLED_APPS switches it on."""
