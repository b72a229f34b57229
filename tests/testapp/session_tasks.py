"""Tasks that leave things on their connection, and one that looks for them."""

from django.db import connection

from django_deadletter import task
from tests.support.database import sql


@task
def leaves(*statements, schema=None, fails=False):
    connection.force_debug_cursor = True
    if schema:
        connection.set_schema(schema, include_public=False)
    for statement in statements:
        sql(statement)
    if fails:
        raise ValueError("The job fails.")


@task
def looks(question):
    return [connection.force_debug_cursor, sql(question)[0][0]]
