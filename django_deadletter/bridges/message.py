"""What a bridge knows of one delivered message, and the job's row that is made from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.text import storable
from ..errors import UnknownTask
from ..execution import undecoded
from ..execution.logs import brief, log_error
from ..payloads.arguments import Arguments
from ..payloads.envelopes import Envelope, likeness
from ..policy import keys
from ..policy.definitions import Definition, from_settings_alone
from ..policy.options import Policy
from ..policy.sources import Ticket
from ..store.jobs import NewJob

# An origin is indexed, and an index entry has room for about 2,700 bytes.
_LONGEST_ORIGIN = 500


@dataclass(frozen=True)
class Unreadable(Definition):
    """Stands in for a definition that could not be read. Its messages die without running."""

    problem: str = field(kw_only=True)

    def refusal(self) -> UnknownTask:
        problem = f"{self.name} was not run, because its policy cannot be read: {self.problem}"
        return UnknownTask(problem, reason="cannot_read_policy")


def read_definition(name: str, read: Callable[[], Definition]) -> Definition:
    """Return what `read` returns, or a stand-in that refuses to run if it raises."""
    try:
        return read()
    except Exception as error:
        return Unreadable(name, Policy(), problem=brief(error))


def definition_without_function(name: str) -> Definition:
    """Return what the settings say of a task whose function is unknown or must not be imported."""
    return read_definition(name, lambda: from_settings_alone(name))


@dataclass(frozen=True)
class Message:
    source: str
    ticket: Ticket
    # From `define_bridged(name, function)`, or for a stream from `define(task)`.
    definition: Definition
    queue: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    # Returns what `Source.send` needs, as JSON. It is called late or never, so it must not read
    # anything that the task can change. With None, our own worker runs the job.
    seal: Callable[[], dict[str, Any]] | None = None
    # How many deliveries may go unanswered before the job is dead. It is above 1 only if the
    # source delivers an unanswered message again.
    deliveries: int = 1
    # For a job that our own worker will run: its task's values, and `middleware.capture(task)`.
    backend: str = ""
    priority: int = 0
    metadata: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "definition", widen_secret_args(self.definition, self.args, self.kwargs)
        )

    def __str__(self) -> str:
        return f"The message {self.origin!r} of {self.definition.name!r}"

    @property
    def is_brokered(self) -> bool:
        return self.seal is not None

    @property
    def needs_gate(self) -> bool:
        policy = self.definition.policy
        return bool(
            policy.idempotency_key or policy.ordering_key or policy.is_limited or policy.atomic
        )

    @property
    def version(self) -> int:
        return self.definition.policy.version

    @property
    def origin(self) -> str:
        origin = self.ticket.origin
        shown = storable(origin, _LONGEST_ORIGIN)
        return origin if shown == origin else f"{shown} #{keys.digest(origin)}"

    def as_job(self, arguments: Arguments, opaque: list[str]) -> tuple[NewJob, str | None]:
        """
        Make the job and its envelope, whether or not the arguments fit the function.

        If a key or a tag fails, the job has none. `JobClaim` then makes the keys before it runs it.
        """
        assert self.seal  # A stream's message, which has none, is a `PreparedMessage`.
        try:
            job = NewJob(*arguments.dump(self.definition.policy.secret_args))
        except ValueError:
            opaque = list(arguments.by_name())
            job = NewJob(*arguments.with_values(dict.fromkeys(opaque, "(too large)")).dump())
        try:
            _add_keys(job, self.definition, arguments, self.args, self.kwargs)
        except Exception as error:
            redactor = self.definition.redactor(arguments)
            log_error(f"A key or a tag of {self.definition.name} failed", error, redactor)
            job = NewJob(job.payload, job.secrets)
        return job, Envelope(self.seal(), self.deliveries, arguments.names, opaque).dump()

    def keys_of(self, args: Sequence[Any], kwargs: Mapping[str, Any], secrets: str) -> NewJob:
        """Make a job with no payload that has the keys for these arguments."""
        definition = replace(self.definition, policy=replace(self.definition.policy, tags=()))
        arguments, _ = likeness(args, kwargs, definition.positional_names)
        _add_keys(job := NewJob("", secrets), definition, arguments, args, kwargs)
        return job


@dataclass(frozen=True)
class PreparedMessage(Message):
    """A message whose job was made in advance: a stream's, or one that is read from the spool."""

    job: NewJob = field(default_factory=lambda: NewJob(""))
    envelope: str | None = None
    # The version of the job's arguments, where it may differ from the task's.
    job_version: int | None = None

    def as_job(self, arguments: Arguments, opaque: list[str]) -> tuple[NewJob, str | None]:
        return self.job, self.envelope

    @property
    def version(self) -> int:
        return super().version if self.job_version is None else self.job_version


def _add_keys(
    job: NewJob,
    definition: Definition,
    arguments: Arguments,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> None:
    """Add keys made from the JSON `arguments`, or else from the objects, as "{order.pk}" needs."""
    try:
        undecoded.add_keys(job, definition, arguments)
    except Exception:
        undecoded.add_keys(job, definition, replace(arguments, args=[*args], kwargs={**kwargs}))


def widen_secret_args(
    definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Definition:
    """
    Return the definition with every argument that may be a secret declared as one.

    Secrets are declared by name. If the arguments do not fit the signature, nothing tells which
    position has which name.
    """
    if isinstance(definition, Unreadable):
        return replace(definition, policy=Policy(secret_args=("args", *kwargs)))
    hidden, names = definition.policy.secret_args, definition.positional_names
    if not (hidden and args):
        return definition
    try:
        definition.signature.bind(*args, **kwargs)
    except TypeError:  # Its function is gone or has changed, or a decorator adds an argument.
        pass
    else:
        if all(name in definition.signature.parameters or name in kwargs for name in hidden):
            return definition
        names = names[-1:]
    hidden = (*hidden, *(name.lstrip("*") for name in names))
    return replace(definition, policy=replace(definition.policy, secret_args=hidden))
