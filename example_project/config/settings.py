"""
Settings for the example shop. Not for production.

SHOP_DATA          the folder of the SQLite database
SHOP_POSTGRES      the name of a PostgreSQL database to use instead; PGHOST, PGUSER... say where
SHOP_PROVIDER_URL  where `python -m provider` listens
SHOP_REDIS_URL     the Redis that `manage.py read_customers` reads
"""

import os
from pathlib import Path
from typing import Any

from provider import API_KEY

DATA_DIR = Path(os.environ.get("SHOP_DATA") or Path(__file__).resolve().parent.parent)

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_deadletter",
    "django_prometheus",
    "shop",
]

TASKS = {"default": {"BACKEND": "django_deadletter.backend.DeadLetterBackend"}}

DEADLETTER = {
    # Far less patient than the defaults, so that you can watch a job die.
    "POLICY": {"max_attempts": 3, "backoff": [1, 2], "jitter": 0.5, "retry_window": 12},
    "OVERRIDES": {
        "shop.tasks.add_up_takings": {"schedule": {"every": 10}},
        # With retries, an outage would hold these, and leave you no dead letters to replay.
        "shop.tasks.send_welcome_email": {"max_attempts": 1},
        # These have the default window, so they sit an outage out.
        "shop.tasks.send_newsletter": {"retry_window": None, "uses": ["newsletters"]},
    },
    "SERVICES": {"newsletters": {"rate_limit": "20/s", "concurrency_limit": 2}},
    "TASK_MODULES": ["shop.flows"],
    "CODE_VERSION": "1.0.0",
    # The demo listens on loopback only. A real site sets METRICS_TOKEN instead.
    "METRICS_PUBLIC": True,
}

DATABASES: dict[str, dict[str, Any]] = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATA_DIR / "db.sqlite3",
        # The site and the worker write at once. WAL lets readers carry on, and an immediate
        # transaction waits for the write lock where a deferred one would fail.
        "OPTIONS": {
            "init_command": "PRAGMA journal_mode=WAL",
            "transaction_mode": "IMMEDIATE",
            "timeout": 20,
        },
    }
}
if postgres := os.environ.get("SHOP_POSTGRES"):
    DATABASES["default"] = {"ENGINE": "django.db.backends.postgresql", "NAME": postgres}

PROVIDER_URL = os.environ.get("SHOP_PROVIDER_URL", "http://127.0.0.1:8001")
PROVIDER_API_KEY = API_KEY

DEBUG = True
SECRET_KEY = "only for the example"
ROOT_URLCONF = "config.urls"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

MIDDLEWARE = [
    "django_prometheus.middleware.PrometheusBeforeMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django_prometheus.middleware.PrometheusAfterMiddleware",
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
