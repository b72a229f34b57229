import socket
import subprocess
import sys

from tests.support.ports import free_port
from tests.support.workers import ROOT


def test_a_port_that_nothing_listens_on_yet_is_given_to_nobody_else():
    ours = {free_port(), free_port()}
    script = "from tests.support.ports import free_port; print(free_port())"
    theirs = int(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT))
    assert len(ours | {theirs}) == 3

    for _ in range(100):
        with socket.create_server(("127.0.0.1", 0)) as any_port:
            assert any_port.getsockname()[1] > max(ours)
