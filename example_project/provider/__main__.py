"""Run the provider by itself: python -m provider [PORT]"""

import argparse
import threading
from contextlib import suppress

from . import Provider

parser = argparse.ArgumentParser(description="A stand-in mail and payment provider.")
parser.add_argument("port", type=int, nargs="?", default=8001)

with Provider(parser.parse_args().port) as provider, suppress(KeyboardInterrupt):
    print(f"The provider listens at {provider.url}", flush=True)
    threading.Event().wait()
