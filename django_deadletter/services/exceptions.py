"""The exceptions by which a service refuses a request."""


class Refused(ValueError):
    """The request cannot be carried out as it was made. Nothing was written."""


class BadReason(Refused):
    """The reason is missing or too long."""


class Changed(Refused):
    """A pause is no longer as the person saw it."""


class StalePlan(Refused):
    """A replay would run something other than what its preview showed."""
