"""A task that sets its progress under a real worker."""

from django_deadletter import current_job, task
from tests.testapp.worker_tasks import hold


@task(atomic=True)
def export(is_watched):
    job = current_job()
    job.save_checkpoint("which locks the job's row")
    for done in range(1, 1001):
        job.set_progress(done, 1000)
        if is_watched and done == 500:
            hold("export")
