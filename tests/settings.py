"""Settings for the suite. TEST_DATABASE=postgres runs it on a throwaway PostgreSQL cluster."""

import os

import django

POSTGRES = os.environ.get("TEST_DATABASE", "sqlite") == "postgres"

# conftest.py fills in where the database is.
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": "postgres",
        "USER": "postgres",
        "HOST": "127.0.0.1",
        "PORT": "no cluster yet",
    }
    if POSTGRES
    else {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
}

SECRET_KEY = "only for the tests"
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "testserver"]
ROOT_URLCONF = "tests.urls"
# The metrics view stays closed, as it is by default, until a test opens it.
SILENCED_SYSTEM_CHECKS = ["django_deadletter.W006"]
STATIC_URL = "/static/"
USE_TZ = True
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_deadletter",
    "tests.testapp",
    "shop",
]
MIDDLEWARE = [
    "tests.support.csp.middleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
if django.VERSION >= (6, 1):
    MAILERS = {"default": {"BACKEND": "django.core.mail.backends.locmem.EmailBackend"}}
else:
    EMAIL_BACKEND = "django.core.mail.backends.locmem.EmailBackend"
TASKS = {
    "default": {
        "BACKEND": "django_deadletter.backend.DeadLetterBackend",
        "QUEUES": ["default", "mail"],
    }
}
