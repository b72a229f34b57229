"""Run jobs. The same as `runworker`, for a project in which another app has that name."""

from argparse import ArgumentParser, Namespace

from ..commands import runworker
from . import Report


def add_arguments(parser: ArgumentParser) -> None:
    runworker.Command().add_arguments(parser)


def run(options: Namespace) -> Report:
    runworker.Command(stderr=getattr(options, "stderr", None)).handle(**vars(options))
    return Report({}, [])
