"""Each module has `measure(run)`, which prints its table and returns its targets."""

NAMES = [
    "noop",
    "insert",
    "protected",
    "options",
    "latency",
    "wake",
    "gather",
    "enqueue",
    "deaths",
    "idle",
    "memory",
    "growth",
    "stored",
    "waiting",
    "threads",
    "sqlite",
    "workers",
]
