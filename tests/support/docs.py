"""
Run the Python blocks on a page of the docs as one module.

A block that cannot run by itself opens with ```python fragment, and only has to parse.
"""

import re
import sys
from functools import cache
from pathlib import Path
from textwrap import dedent
from types import ModuleType

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(p.relative_to(ROOT)) for p in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")))

_BLOCK = re.compile(r"^( *)```python( fragment)?\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def blocks(page):
    """Yield `(is_fragment, code)` for each block. The code keeps the page's line numbers."""
    text = (ROOT / page).read_text()
    for block in _BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, block.start(3)) + dedent(block[3])
        yield bool(block[2]), compile(source, str(ROOT / page), "exec")


@cache
def run(page):
    module = ModuleType(re.sub(r"\W", "_", page))
    # A job finds its task by importing the module.
    sys.modules[module.__name__] = module
    for is_fragment, code in blocks(page):
        if not is_fragment:
            exec(code, vars(module))
    return module
