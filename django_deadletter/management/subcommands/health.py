"""Say whether a queue is stalled or the database takes no writes. It exits with 1 if so."""

from argparse import ArgumentParser, Namespace

from ...monitoring import health
from . import Exit, Report
from ._terminal import table


def add_arguments(parser: ArgumentParser) -> None:
    """Add nothing: this subcommand takes only the shared options."""


def run(options: Namespace) -> Report:
    data = health.summary()
    if data["status"] == "ok":
        return Report(data, ["No queue is stalled."])
    if not (stalls := data["stalled"]):
        return Report(
            data, [], Exit.REFUSED, data.get("explanation", "The database cannot be read.")
        )
    rows = [(s["queue"], s["jobs"], s["seconds"], s["explanation"]) for s in stalls]
    lines = table(["queue", "jobs", "seconds", "cause"], rows, widest=100)
    return Report(data, lines, Exit.REFUSED, f"Stalled: {', '.join(row[0] for row in rows)}.")
