"""A virtual environment for each queue, so that none imports or shares another's packages."""

import subprocess
import sys
from pathlib import Path

from .. import peers
from .site import ROOT

VERSIONS = ROOT / "benchmarks/versions.txt"


def python(folder: Path, name: str) -> str:
    """The queue's interpreter. Its packages are installed unless they already are."""
    home = folder.absolute() / name
    interpreter, stamp = str(home / "bin/python"), home / "installed"
    requirements = ["Django", "psycopg[binary]", *peers.load(name).REQUIREMENTS]
    sources = [VERSIONS, ROOT / "pyproject.toml"] if name == peers.OURS else [VERSIONS]
    wanted = "\n".join([*requirements, *(path.read_text() for path in sources)])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {name} in {home}", file=sys.stderr)
        if not (home / "bin/pip").exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
        pip = [interpreter, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "-c", VERSIONS, *requirements], cwd=ROOT, check=True)
        stamp.write_text(wanted)
    return interpreter
