"""Take the README's screenshots from the example shop's real failures: make screenshots"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import django
from django.core.management import call_command
from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1] / "example_project"))

import demo
from provider import Provider

WIDTH = 1100


@contextmanager
def shop_after_a_bad_day(folder: str) -> Iterator[str]:
    """The demo with a larger outage, in a database of its own. Yields its address."""
    os.environ.pop("SHOP_POSTGRES", None)
    os.environ.update(DJANGO_SETTINGS_MODULE="config.settings", SHOP_DATA=folder)
    django.setup()
    from shop import services, staging

    from django_deadletter.models import Job

    with Provider() as provider:
        call_command("migrate", verbosity=0)
        staging.create_logins()
        staging.start_incidents(provider)
        for number in range(40):
            services.sign_up(f"reader{number}@outage.example")
        for number in range(2):
            services.place_order(f"buyer{number}@expired-key.example", "tok_visa")

        with demo.site(0) as address, demo.worker(provider, "--processes", "3") as worker:
            demo.wait(worker, until=lambda: not Job.objects.filter(finished_at=None).exists())
            yield address


def photograph(site: str, folder: Path) -> None:
    from shop.staging import PASSWORD

    from django_deadletter.models import DeadLetter

    payment = DeadLetter.objects.filter(task__endswith="pay_order").earliest("pk")
    typo = DeadLetter.objects.get(reason="invalid_recipient")
    # Each with the height at which it is cut off.
    pages = {
        "overview": ("overview/", 968),
        "preview": (f"deadletter/replay/?fingerprint={payment.fingerprint}", 1120),
        "dead-letter": (f"deadletter/{typo.pk}/change/", 785),
    }
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page()
        page.add_init_script("localStorage['django.admin.navSidebarIsOpen'] = 'false'")
        page.goto(f"{site}/admin/login/?next=/admin/")
        page.fill("[name=username]", "supervisor")
        page.fill("[name=password]", PASSWORD)
        page.click("[type=submit]")
        page.wait_for_url(f"{site}/admin/")
        for name, (path, height) in pages.items():
            page.set_viewport_size({"width": WIDTH, "height": height})
            if not page.goto(f"{site}/admin/django_deadletter/{path}").ok:
                sys.exit(f"{path} did not open.")
            page.screenshot(path=folder / f"{name}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--into", type=Path, default=Path(__file__).with_name("images"))
    into = parser.parse_args().into
    into.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, shop_after_a_bad_day(folder) as site:
        photograph(site, into)


if __name__ == "__main__":
    main()
