"""A worker whose settings set Sentry up, before it forks."""

import os

import sentry_sdk
from sentry_sdk.integrations.django import DjangoIntegration

from tests.support.worker_settings import *  # noqa: F403

sentry_sdk.init(
    dsn=f"http://key@{os.environ['TEST_COLLECTOR']}/1",
    traces_sample_rate=1.0,
    integrations=[DjangoIntegration()],
    # The first spares the import of every installed library. The collector cannot read Brotli.
    auto_enabling_integrations=False,
    _experiments={"transport_compression_algo": "gzip"},
)
