import subprocess


def tree(root):
    """The ids of a process and all its descendants, which may have left its process group."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    pairs = [tuple(map(int, line.split())) for line in table.splitlines()]
    pids = [root]
    for parent in pids:
        pids += [pid for pid, ppid in pairs if ppid == parent]
    return pids
