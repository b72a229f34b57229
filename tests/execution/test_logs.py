from django_deadletter import errors
from django_deadletter.execution.logs import log_outcome
from tests.support import inline
from tests.testapp import tasks


def test_a_reason_or_a_task_name_cannot_forge_a_log_line(script, caplog):
    text = "=1+1 %s\nERROR forged\x1b[2J"
    script.append(errors.NotFound(text, reason=text))
    tasks.scripted.enqueue(text)
    (claim,) = inline.claim()
    outcome = inline.run(claim)
    claim.task = text
    caplog.clear()
    log_outcome(claim, outcome)
    (record,) = caplog.records
    for line in record.getMessage(), record.task, record.reason:
        assert "forged" in line and line.isprintable()
