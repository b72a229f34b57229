"""What installing the package does to a project that has other packages."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {k: v for k, v in PROJECT["optional-dependencies"].items() if k not in ("test", "lint")}

WITH_AN_OLD_BACKPORT = """
import sys, types, django

django.VERSION = (5, 2, 0, "final", 0)
sys.modules["django_tasks"] = types.SimpleNamespace(__version__="0.7.0")
from django_deadletter import task
"""


@pytest.mark.parametrize("extra", EXTRAS)
def test_what_an_extra_has_installed_accepts_every_django_that_we_support(extra):
    supported = [line.split()[-1] for line in PROJECT["classifiers"] if ":: Django ::" in line]
    for ours in map(Requirement, PROJECT["dependencies"] + EXTRAS[extra]):
        assert metadata.version(ours.name) in ours.specifier
        for theirs in map(Requirement, metadata.requires(ours.name) or []):
            if theirs.name.lower() == "django" and not theirs.marker:
                assert list(theirs.specifier.filter(supported)) == supported, ours.name


def test_a_backport_that_another_package_has_downgraded_is_explained():
    command = [sys.executable, "-c", WITH_AN_OLD_BACKPORT]
    error = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
    assert "needs django-tasks 0.12 or later, and 0.7.0 is installed" in error
    assert "upgrade Wagtail" in error
