"""The exceptions by which a service refuses a request."""


class Refused(ValueError):
    """It cannot be done as it was asked for. Nothing was written."""


class BadReason(Refused):
    """The reason is missing or too long."""


class StalePlan(Refused):
    """What would run is no longer what was shown."""
