"""Take the docs' screenshots from the example shop's real failures: make screenshots"""

import argparse
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import django
from django.conf import settings
from django.core.management import call_command
from django.utils import timezone
from playwright.sync_api import Page, sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1] / "example_project"))

import demo
from provider import Provider

WIDTH = 1200
WALK_WIDTH = 960


@contextmanager
def shop_after_a_bad_day(folder: str) -> Iterator[tuple[str, Provider]]:
    """Run the demo in a new database, and yield its address and provider."""
    os.environ.pop("SHOP_POSTGRES", None)
    os.environ.update(DJANGO_SETTINGS_MODULE="config.settings", SHOP_DATA=folder)
    django.setup()
    from shop import staging

    from django_deadletter.models import CounterBatch, Job

    with Provider() as provider:
        settings.PROVIDER_URL = provider.url
        call_command("migrate", verbosity=0)
        staging.create_logins()
        trade_for_an_hour(provider)
        staging.start_incidents(provider)

        with demo.site(0) as address, demo.worker(provider, "--processes", "3") as worker:
            demo.wait(worker, until=lambda: not Job.objects.filter(finished_at=None).exists())
            staging.ask_for_approval()
            demo.wait(worker, until=lambda: CounterBatch.objects.count() == 1)
            yield address, provider


def trade_for_an_hour(provider: Provider) -> None:
    """Run real jobs and date their counts back, so that the charts have more than one bar."""
    from shop import services

    from django_deadletter.models import CounterBatch
    from django_deadletter.store import counters
    from django_deadletter.testing import run_jobs

    provider.service.switch("flaky", only="@flaky.example")
    chance, now = random.Random(1), timezone.now()
    for minutes in range(58, 0, -2):
        for _ in range(chance.randint(10, 22)):
            domain = "flaky.example" if chance.random() < 0.04 else "example.com"
            services.sign_up("reader@example.com")
            services.place_order(f"buyer@{domain}", "tok_visa")
        run_jobs()
        then = now - timedelta(minutes=minutes)
        CounterBatch.objects.exclude(added_at=None).update(added_at=then)
        counters.fold()


@contextmanager
def logged_in(site: str, username: str) -> Iterator[Page]:
    from shop.staging import PASSWORD

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(base_url=f"{site}/admin/django_deadletter/")
        page.add_init_script("localStorage['django.admin.navSidebarIsOpen'] = 'false'")
        page.goto("/admin/login/?next=/admin/")
        page.fill("[name=username]", username)
        page.fill("[name=password]", PASSWORD)
        page.click("[type=submit]")
        page.wait_for_url(f"{site}/admin/")
        yield page


def photograph_pages(site: str, folder: Path) -> None:
    """Take the pictures of the README and of console.md."""
    from django_deadletter.models import DeadLetter

    payment = DeadLetter.objects.filter(task__endswith="pay_order").earliest("pk")
    typo = DeadLetter.objects.get(reason="invalid_recipient")
    # Each with the height at which it is cut off.
    pages = {
        "overview": ("overview/", 988),
        "tasks": ("taskactivity/", 925),
        "preview": (f"deadletter/replay/?fingerprint={payment.fingerprint}", 1195),
        "dead-letter": (f"deadletter/{typo.pk}/change/", 785),
    }
    with logged_in(site, "supervisor") as page:
        for name, (path, height) in pages.items():
            page.set_viewport_size({"width": WIDTH, "height": height})
            if not page.goto(path).ok:
                sys.exit(f"{path} did not open.")
            page.screenshot(path=folder / f"{name}.png")


def photograph_replay(site: str, folder: Path) -> None:
    """Replay the largest failure group, with a picture of each step for replay-in-the-admin.md."""
    with logged_in(site, "operator") as page:
        page.set_viewport_size({"width": WALK_WIDTH, "height": 400})
        content = page.locator("#content")
        replay = page.get_by_role("link", name="Replay…")

        page.goto("overview/")
        page.locator("article", has=replay).first.screenshot(path=folder / "walk-group.png")

        replay.first.click()
        page.fill("[name=reason]", "The mail provider is back")
        page.check("[name=start][value=now]")
        content.screenshot(path=folder / "walk-preview.png")

        page.get_by_role("button", name="Continue…").click()
        confirm = page.get_by_role("button", name="Yes, replay")
        confirm.wait_for()
        content.screenshot(path=folder / "walk-confirm.png")

        confirm.click()
        # The page reloads itself until the replay has ended.
        page.locator("dt", has_text="Finished").wait_for(timeout=120_000)
        content.screenshot(path=folder / "walk-finished.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--into", type=Path, default=Path(__file__).with_name("images"))
    into = parser.parse_args().into
    into.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, shop_after_a_bad_day(folder) as (site, provider):
        photograph_pages(site, into)
        provider.service.switch("healthy")
        photograph_replay(site, into)


if __name__ == "__main__":
    main()
