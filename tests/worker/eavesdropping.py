"""Logging that misses nothing. It is set up before any model can be imported."""

import json
import logging
import os
from pathlib import Path

from django.utils.log import AdminEmailHandler


def mark(name, **line):
    with Path(os.environ["TEST_FOLDER"], f"{name}.marks").open("ab", buffering=0) as marks:
        marks.write(f"{json.dumps(line)}\n".encode())


class Records(logging.Handler):
    """All that an error reporter could read: the text, the extras and the frames' locals."""

    def emit(self, record):
        parts = [self.format(record), repr(vars(record))]
        frames = record.exc_info[2] if record.exc_info else None
        while frames:
            parts.append(repr(frames.tb_frame.f_locals))
            frames = frames.tb_next
        mark("records", logger=record.name, text="\n".join(parts))


class MailToAdmins(AdminEmailHandler):
    def send_mail(self, subject, message, *args, html_message=None, **kwargs):
        mark("mail", text=f"{subject}\n{message}\n{html_message}")


LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {
        "records": {"class": f"{__name__}.Records"},
        "mail": {"class": f"{__name__}.MailToAdmins", "level": "ERROR", "include_html": True},
    },
    "root": {"level": "DEBUG", "handlers": ["records", "mail"]},
    "loggers": {"django": {"level": "DEBUG"}},
}
