"""The shipped rules and dashboard, against Prometheus's own programs."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import httpx
import pytest
from django.db import connection

from tests.support import metrics
from tests.support.metrics import a_bit_of_everything
from tests.support.ports import free_port
from tests.support.workers import ROOT, wait_until

pytestmark = [
    pytest.mark.sqlite,
    pytest.mark.skipif(
        not (shutil.which("promtool") or os.environ.get("CI")),
        reason='THE RULES AND THE DASHBOARD WERE NOT TESTED: "apt install prometheus"',
    ),
]

RULES = ROOT / "contrib/prometheus-rules.yml"
ALERTS = re.findall(r"alert: Deadletter(\w+)", RULES.read_text())
QUEUE = '{queue="mail"}'
SLOT = '{worker="w",slot="0.0"}'

# Minute by minute for three hours. A job runs for 50 minutes of the hour that it is allowed, and
# others wait for next week or at the gate.
HEALTHY = {
    "database_up{}": "1x180",
    f"queue_stalled{QUEUE}": "0x180",
    f"worker_last_loop_timestamp_seconds{SLOT}": "0+60x130 7800x49",
    f"worker_slot_timeout_seconds{SLOT}": "0x130 3600x49",
    'oldest_job_age_seconds{queue="mail",state="queued"}': "5x180",
    'oldest_job_age_seconds{queue="mail",state="scheduled"}': "0+60x180",
    'oldest_job_age_seconds{queue="mail",state="blocked"}': "0+60x180",
    f"scheduled_lateness_seconds{QUEUE}": "0x180",
    f"open_dead_letters{QUEUE}": "5x170 2x9",
    f"oldest_open_age_seconds{QUEUE}": "0+60x180",
    f"effects_in_doubt{QUEUE}": "0x180",
    'replays{state="running"}': "1x180",
    'jobs{queue="mail",state="skipped"}': "0+5x180",
    f"reaped_jobs_total{QUEUE}": "3x180",
}
TROUBLE = {
    "MetricsMissing": {"database_up{}": "1x160"},
    "DatabaseDown": {"database_up{}": "1x170 0x9"},
    "QueueStalled": {f"queue_stalled{QUEUE}": "0x170 1x9"},
    "SlotHung": {f"worker_slot_timeout_seconds{SLOT}": "0x130 300x49"},
    "QueueSlow": {'oldest_job_age_seconds{queue="mail",state="queued"}': "0+60x180"},
    "ScheduledJobsLate": {f"scheduled_lateness_seconds{QUEUE}": "0x170 60+60x9"},
    "JobsDying": {f"open_dead_letters{QUEUE}": "0x175 1x4"},
    "LeftOpen": {f"oldest_open_age_seconds{QUEUE}": "80000+60x180"},
    "EffectInDoubt": {f"effects_in_doubt{QUEUE}": "0x175 1x4"},
    "ReplayWaiting": {'replays{state="halted"}': "0x150 1x29"},
    "SkipsRising": {'jobs{queue="mail",state="skipped"}': "0x150 0+5x29"},
    "JobsReaped": {f"reaped_jobs_total{QUEUE}": "0x175 1x4"},
    "WaitingForPerson": {f"waiting_for_person{QUEUE}": "0x175 1x4"},
    "OrderingKeyStopped": {f"stopped_ordering_keys{QUEUE}": "0x175 1x4"},
    "BreakerTripped": {'tripped_breakers{task="sync"}': "_x170 1x10"},
    "PausedTooLong": {
        f"queue_paused_seconds{QUEUE}": "0+60x180",
        'oldest_job_age_seconds{queue="mail",state="queued"}': "0+60x180",
    },
}


def scenario(changes, firing):
    """Two web processes report it, and each alert has to fire once."""
    return {
        "name": " ".join(firing) or "healthy",
        "interval": "1m",
        "input_series": [
            {"series": "deadletter_" + name.replace("{", f'{{instance="{web}",'), "values": values}
            for name, values in (HEALTHY | changes).items()
            for web in "ab"
        ],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "180m",
                "exp_samples": [
                    {"labels": f'{{alertname="Deadletter{name}"}}', "value": 1} for name in firing
                ],
            }
        ],
    }


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    return done.returncode, done.stdout + done.stderr


def test_each_rule_fires_for_its_own_trouble_and_for_nothing_else(tmp_path):
    tests = [scenario({}, []), *(scenario(TROUBLE[name], [name]) for name in ALERTS)]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    code, output = promtool("test", "rules", tmp_path / "tests.yml")
    assert code == 0, output


def test_promtool_finds_no_fault_in_the_page_which_has_all_that_the_rules_use(script):
    a_bit_of_everything()
    page = metrics.page()
    assert promtool("check", "metrics", input=page) == (0, "")
    served = set(re.findall(r"^deadletter_\w+", page, re.MULTILINE))
    assert set(re.findall(r"deadletter_\w+", RULES.read_text())) <= served


def test_the_docs_say_what_to_do_about_every_alert():
    assert (
        re.findall(r"`Deadletter(\w+)`", (ROOT / "docs/operate/runbook.md").read_text()) == ALERTS
    )


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(*command, **options):
            stack.callback(stack.enter_context(subprocess.Popen(command, **options)).kill)

        yield start


def test_every_panel_has_data_from_the_example_in_multiprocess_mode(
    transactional_db, script, start, tmp_path
):
    site, prometheus = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    scrape = {"job_name": "shop", "static_configs": [{"targets": [site]}]}
    # The interval is also a scrape's time-out.
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    start("prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data",
          f"--web.listen-address={prometheus}", cwd=tmp_path)  # fmt: skip

    a_bit_of_everything()
    with closing(sqlite3.connect(tmp_path / "db.sqlite3")) as copy:
        connection.connection.backup(copy)
    env = os.environ | {
        "DJANGO_SETTINGS_MODULE": "config.settings",
        "PYTHONPATH": str(ROOT),
        "SHOP_DATA": str(tmp_path),
        "SHOP_POSTGRES": "",
        "PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "counters"),
    }
    (tmp_path / "counters").mkdir()
    manage = ROOT / "example_project/manage.py"
    start(sys.executable, manage, "runserver", "--noreload", site, env=env)

    with httpx.Client(base_url=f"http://{prometheus}/api/v1", trust_env=False, timeout=60) as api:
        moment = {}

        def query(expression):
            for name, value in ("$job", "shop"), ("$queue", ".*"), ("$__rate_interval", "1m"):
                expression = expression.replace(name, value)
            return api.get("query", params={"query": expression, **moment}).json()["data"]["result"]

        def second_scrape():
            with suppress(httpx.TransportError, json.JSONDecodeError, IndexError):
                return query("deadletter_jobs[1m]")[0]["values"][1][0]

        # Not now: a later scrape that times out would mark every series as gone.
        moment["time"] = wait_until(second_scrape) + 0.01
        dashboard = json.loads((ROOT / "contrib/grafana-dashboard.json").read_text())
        found = {p["title"]: query(p["targets"][0]["expr"]) for p in dashboard["panels"]}
        assert [title for title, series in found.items() if not series] == []
        assert found["Effects in doubt"][0]["value"][1] == "1"
        for variable in dashboard["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert label in query(series)[0]["metric"]
        assert query("django_http_requests_before_middlewares_total")
