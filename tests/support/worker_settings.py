"""Settings for processes that the tests start: the suite's, changed through the environment."""

import json
import os
from datetime import UTC, datetime, timedelta

from tests.settings import *  # noqa: F403

globals().update(json.loads(os.environ["TEST_SETTINGS"]))

if minutes := os.environ.get("TEST_CLOCK_SKEW_MINUTES"):
    import time_machine

    time_machine.travel(datetime.now(UTC) + timedelta(minutes=int(minutes))).start()
