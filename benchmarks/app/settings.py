"""A bare project. `Site` adds the database and the queue's own settings."""

import json
import os

SECRET_KEY = "benchmark"
globals().update(json.loads(os.environ["BENCHMARK_SETTINGS"]))
