import logging


class Handler(logging.Handler):
    def emit(self, record):
        from tests.testapp.worker_tasks import hold, mark

        mark("logged", task=record.task, outcome=record.outcome)
        hold("log")
