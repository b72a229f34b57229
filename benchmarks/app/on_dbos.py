"""The protected job, for DBOS."""

from dbos import DBOS

from . import work

step = DBOS.step(name="step")(work.step)


@DBOS.workflow(name="protected")
def protected(kind: str, number: int) -> None:
    work.perform(kind, number)
    step(number, 0)
    step(number, 1)
