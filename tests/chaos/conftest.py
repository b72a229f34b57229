import pytest
from django.db import connection

from . import checker, record


@pytest.fixture
def check(db):
    """Makes the record's tables. Call it for the names of the rules that are broken."""

    def broken():
        with connection.cursor() as cursor:
            return set(checker.violations(cursor))

    record.create()
    yield broken
    record.drop()
