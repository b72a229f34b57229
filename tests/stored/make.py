"""
Freeze what this version stores: `python -m tests.stored.make`. Run it once, just before a release.

It needs PostgreSQL's server programs, and never replaces a dump.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder
from django.test import override_settings

from tests.support.postgres import Cluster

ROOT = Path(__file__).parents[2]
APP = "django_deadletter"


def main():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    if (target := Path(__file__).with_name(version)).exists():
        sys.exit(
            f"There is a dump of {version}. If that is released, people's databases look like it: "
            "raise the version in pyproject.toml. Only an unreleased one may be deleted."
        )
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, version)).mkdir()
        for database in "sqlite", "postgres":
            env = {"TEST_DATABASE": database, "DJANGO_SETTINGS_MODULE": "tests.settings"}
            command = [sys.executable, "-m", __spec__.name, "--into", folder]
            subprocess.run(command, env=os.environ | env, cwd=ROOT, check=True)
        shutil.move(folder, target)
    print(f"Wrote {target.relative_to(ROOT)}")


def dump(folder):
    sys.path.append(str(ROOT / "example_project"))
    if settings.POSTGRES:
        with Cluster() as cluster:
            settings.DATABASES["default"]["PORT"] = cluster.port
            contents = fill()
            command = [cluster.programs / "pg_dump", "-t", f"{APP}_*", "--no-owner"]
            sql = subprocess.check_output([*command, address(cluster, "postgres")], text=True)
        # Comments, and commands that only the newest psql knows.
        sql = re.sub(r"(?m)^(--.*|\\(un)?restrict .*|SET transaction_timeout.*|)\n", "", sql)
    else:
        contents = fill()
        ours = rf"""(CREATE|INSERT)[^(]*["']{APP}_|INSERT INTO "sqlite_sequence" VALUES\('{APP}_"""
        sql = "".join(f"{s}\n" for s in connection.connection.iterdump() if re.match(ours, s))
    # Tracebacks name this machine's folders.
    for path in sys.prefix, sys.base_prefix, str(ROOT):
        sql = sql.replace(f"{path}/", "/srv/")
    (folder / f"{connection.vendor}.sql").write_text(sql)
    (folder / f"{connection.vendor}.json").write_text(json.dumps(contents, indent=2) + "\n")


def address(cluster, name):
    return f"postgresql://postgres@127.0.0.1:{cluster.port}/{name}"


def fill():
    django.setup()
    from . import story, tasks

    call_command("migrate", run_syncdb=True, verbosity=0)
    with override_settings(**tasks.SETTINGS):
        jobs = story.tell()
    for model in apps.get_app_config(APP).get_models():
        if not (rows := list(model.objects.values())):
            sys.exit(f"The story leaves no {model.__name__}. Give it a part in story.py.")
        if blank := [name for name in rows[0] if all(row[name] in ("", [], None) for row in rows)]:
            print(f"Blank in every {model.__name__}: {', '.join(blank)}")
    applied = MigrationRecorder(connection).applied_migrations()
    return {"migrations": [name for app, name in applied if app == APP], "jobs": jobs}


if __name__ == "__main__":
    dump(Path(sys.argv[2])) if sys.argv[1:2] == ["--into"] else main()
