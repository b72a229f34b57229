"""Listing the tasks that have rows in a large table."""


def table_sql(table: str, condition: str) -> str:
    """
    Return the definition of `names (task)` for WITH RECURSIVE. Its last row is null.

    It reads one entry for each task from the index that has this condition and begins with `task`.
    """
    first = f"SELECT task FROM {table} WHERE {condition} {{}} ORDER BY task LIMIT 1"
    return f"""names (task) AS (
        SELECT ({first.format("")})
        UNION ALL
        SELECT ({first.format("AND task > names.task")}) FROM names WHERE names.task IS NOT NULL
    )"""
