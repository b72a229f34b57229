"""Tasks that leave things on their connection, and one that looks for them."""

from django.db import connection, transaction

from django_deadletter import task
from tests.support.database import sql
from tests.testapp.worker_tasks import mark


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


@task(atomic=True)
def leaves_atomically(statement, schema=None):
    if schema:
        connection.set_schema(schema, include_public=False)
    sql(statement)
    transaction.on_commit(lambda: mark("committed", path=sql("SHOW search_path")[0][0]))
