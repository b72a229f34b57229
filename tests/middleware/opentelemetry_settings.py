"""A worker whose settings set OpenTelemetry up, before it forks."""

import os
from urllib.request import ProxyHandler, build_opener

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from tests.support.worker_settings import *  # noqa: F403


class Poster(SpanExporter):
    def export(self, spans):
        for span in spans:
            url = f"http://{os.environ['TEST_COLLECTOR']}/"
            build_opener(ProxyHandler({})).open(url, span.to_json().encode()).close()
        return SpanExportResult.SUCCESS


provider = TracerProvider()
# No batch falls due in a test, so only a flush sends a span.
provider.add_span_processor(BatchSpanProcessor(Poster(), schedule_delay_millis=3_600_000))
trace.set_tracer_provider(provider)
