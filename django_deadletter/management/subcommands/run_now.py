"""Preview running a scheduled or sleeping job now, and with --yes confirm it."""

from argparse import ArgumentParser, Namespace

from ...services import job_controls
from . import Report, _controlling


def add_arguments(parser: ArgumentParser) -> None:
    _controlling.add_job(parser, "queue it")


def run(options: Namespace) -> Report:
    return _controlling.on_job(options, job_controls.preview_run_now, job_controls.run_now)
