"""Settings for the workers of a chaos run."""

import os

from tests.support.worker_settings import *  # noqa: F403

# Few, because workers are started again and again.
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django_deadletter"]
ROOT_URLCONF = None
CHAOS_FOLDER = os.environ["TEST_FOLDER"]
# Settings are read before the worker forks.
CHAOS_SUPERVISOR = os.getpid()
