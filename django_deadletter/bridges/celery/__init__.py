"""Dead letters and replay for Celery, switched on by adding this app to INSTALLED_APPS."""
