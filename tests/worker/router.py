class Router:
    def db_for_read(self, model, **hints):
        return "replica" if model._meta.app_label == "django_deadletter" else None

    def db_for_write(self, model, **hints):
        return "jobs" if model._meta.app_label == "django_deadletter" else None
