"""Deciding which category of failure an exception belongs to."""

from collections.abc import Iterator

from ..errors import RETRYABLE, JobError, Transient
from .options import Policy
from .recognise import cause_of, recognise


def cause_chain(error: BaseException) -> Iterator[BaseException]:
    """Yield `error`, and then each error that it was raised `from` or that a library replaced."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = cause_of(link)


def classify(error: BaseException, policy: Policy) -> JobError:
    """Return the `JobError` for an exception. The outermost cause that has a category decides."""
    for link in cause_chain(error):
        if (known := _classify_one(link, policy)) is not None:
            return known
    return JobError()


def stated_by_project(error: BaseException, policy: Policy) -> JobError | None:
    """Return `error` if it is a `JobError`, or else the answer of the task's `classify`."""
    return error if isinstance(error, JobError) else _call_task_classifier(error, policy)


def _classify_one(error: BaseException, policy: Policy) -> JobError | None:
    if (stated := stated_by_project(error, policy)) is not None:
        return stated
    known = recognise(error)
    if isinstance(error, policy.retry_on) and not (known and known.category in RETRYABLE):
        return Transient(reason=known.reason if known else "")
    if isinstance(error, BaseExceptionGroup):
        # One member that a retry cannot help decides for the group.
        members = [classify(member, policy) for member in error.exceptions]
        return next((item for item in members if item.category not in RETRYABLE), members[0])
    return known


def _call_task_classifier(error: BaseException, policy: Policy) -> JobError | None:
    if policy.classify is None:
        return None
    try:
        answer = policy.classify(error)
        if isinstance(answer, type) and issubclass(answer, JobError):
            answer = answer()
        if answer is None or isinstance(answer, JobError):
            return answer
        raise TypeError(f"it returned {type(answer)}, not one of django_deadletter.errors")
    except JobError as raised:
        return raised
    except Exception as broken:
        error.add_note(f"The task's `classify` failed on this error: {broken!r}")
        return None
