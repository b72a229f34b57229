"""Projects unlike the test project, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

pytestmark = pytest.mark.sqlite

SETTINGS = """
    from tests.settings import *
    DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
    ROOT_URLCONF = "urls"
"""
A_DEAD_LETTER = """
    import django
    from django.core.management import call_command
    django.setup()
    call_command("migrate", run_syncdb=True, verbosity=0)

    from django_deadletter import errors
    from django_deadletter.models import AuditEvent
    from tests.support import inline
    from tests.testapp import tasks
    tasks.script.append(errors.NotFound())
    tasks.scripted.enqueue()
    inline.drain()
"""


@pytest.fixture
def run_project(tmp_path):
    def run(settings, story, **files):
        files |= {"settings": dedent(SETTINGS) + dedent(settings)}
        files |= {"story": dedent(A_DEAD_LETTER) + dedent(story)}
        for name, source in files.items():
            path = tmp_path / f"{name.replace('__', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(dedent(source))
        root = Path(__file__).parents[2]
        paths = os.pathsep.join(map(str, [root, root / "example_project"]))
        environment = {**os.environ, "DJANGO_SETTINGS_MODULE": "settings", "PYTHONPATH": paths}
        done = subprocess.run(
            [sys.executable, "story.py"],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[-1]

    return run


def test_a_custom_user_on_a_custom_site_under_another_path_replays(run_project):
    last_line = run_project(
        settings="""
            # Before `auth`, which makes the permissions that the groups need.
            INSTALLED_APPS.remove("django_deadletter")
            INSTALLED_APPS = ["django_deadletter", *INSTALLED_APPS, "people"]
            AUTH_USER_MODEL = "people.Person"
            MIGRATION_MODULES = {"auth": None, "admin": None, "contenttypes": None}
            USE_TZ = False
            TIME_ZONE = "Asia/Tokyo"
        """,
        people__models="""
            import uuid
            from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
            from django.contrib.auth.models import PermissionsMixin
            from django.db import models

            class Person(AbstractBaseUser, PermissionsMixin):
                id = models.UUIDField(primary_key=True, default=uuid.uuid4)
                email = models.EmailField(unique=True)
                is_staff = True
                USERNAME_FIELD = "email"
                objects = BaseUserManager()
        """,
        urls="""
            from django.contrib import admin
            from django.urls import path
            from django_deadletter.admin import register

            site = admin.AdminSite(name="ops")
            register(site)
            urlpatterns = [path("admin/", admin.site.urls), path("back/office/", site.urls)]
        """,
        story="""
            import re
            from django.contrib.auth.models import Group
            from django.test import Client
            from people.models import Person

            user = Person.objects.create(email="oncall@example.com")
            user.groups.add(Group.objects.get(name="Dead letter operators"))
            client = Client()
            client.force_login(user)
            base = "/back/office/django_deadletter/"
            page = client.get(base + "deadletter/1/replay/").text
            fields = {"selection": re.search('name="selection" value="(.*?)"', page)[1]}
            done = client.post(base + "deadletter/1/replay/", fields | {"reason": "ok", "force": 1})
            assert done.url == base + "deadletter/1/change/"
            for model in ("deadletter", "job", "replay", "auditevent"):
                for response in (client.get(f"{base}{model}/{end}") for end in ("", "1/change/")):
                    assert response.status_code == 200
                    assert '"/admin/' not in response.text + page
            event = AuditEvent.objects.get()
            user.groups.add(Group.objects.get(name="Dead letter supervisors"))
            tasks.script.append(errors.NotFound())
            inline.drain()
            for name in ("edit", "reveal", "assign", "note", "resolve", "reopen"):
                response = client.get(f"{base}deadletter/1/{name}/")
                assert response.status_code == 200 and '"/admin/' not in response.text
            done = client.post(base + "deadletter/1/assign/", {"to_me": 1}, follow=True)
            assert "<dd>oncall@example.com</dd>" in done.text
            print(event.actor, event.actor_id == str(user.pk))
        """,
    )
    assert last_line == "oncall@example.com True"


def test_a_project_without_the_admin_or_users_replays_from_the_command_line(run_project):
    last_line = run_project(
        settings='INSTALLED_APPS = ["django_deadletter"]; MIDDLEWARE = TEMPLATES = []',
        urls="urlpatterns = []",
        story="""
            call_command("check")
            call_command("deadletter", *"replay 1 --force --yes --as oncall --reason fixed".split())
            print(AuditEvent.objects.get().actor)
        """,
    )
    assert last_line == "oncall"


def test_under_unfold_every_list_has_its_search_its_rows_and_its_actions(run_project):
    last_line = run_project(
        settings='INSTALLED_APPS.insert(0, "unfold")',
        urls="""
            from django.contrib import admin
            from django.urls import path
            urlpatterns = [path("admin/", admin.site.urls)]
        """,
        story="""
            from django.test import Client
            from tests.support.letters import person, url

            client = Client()
            client.force_login(person("lead", "supervisors"))
            for model in "overview job replay pause worker schedule auditevent deadletter".split():
                page = client.get(url(f"{model}_changelist")).text
                assert "unfold/css" in page and "django_deadletter/themes.css" in page, model
                assert f'action="{url("deadletter_search")}"' in page, model
            assert "Replay all 1" in page and 'name="index"' in page
            assert url("deadletter_change", 1) in page
            ticked = {"action": "replay", "_selected_action": 1, "index": 0}
            preview = client.post(url("deadletter_changelist"), ticked, follow=True)
            print('name="reason"' in preview.text)
        """,
    )
    assert last_line == "True"
