"""Preview cancelling a waiting or running job, and with --yes confirm it."""

from argparse import ArgumentParser, Namespace
from functools import partial

from ...services import job_controls
from . import Report, _choosing, _controlling


def add_arguments(parser: ArgumentParser) -> None:
    _controlling.add_job(parser, "cancel it")
    _controlling.add_members(parser)


def run(options: Namespace) -> Report:
    count = len(job_controls.members_to_cancel([options.id], _choosing.user(options)))
    cancel = partial(job_controls.cancel, with_members=options.members)
    report = _controlling.on_job(options, job_controls.preview_cancel, cancel)
    first, *rest = report.lines
    lines = [first, *_controlling.about_members(count, options), *rest]
    return Report({**report.data, "members": count}, lines)
