"""A consumer of Redis Streams. Its messages are entries with one field, `data`."""

import os
import socket
import time

from django.core.management import BaseCommand, CommandError

from django_deadletter.bridges.streams import consume
from shop import tasks

STREAM, GROUP = "customers", "shop"


class Command(BaseCommand):
    help = f"Apply the stream {STREAM!r} of the Redis at SHOP_REDIS_URL."

    def add_arguments(self, parser):
        parser.add_argument(
            "--idle", type=float, default=60, help="Seconds until a pending entry is taken over."
        )
        parser.add_argument("--burst", action="store_true", help="Exit when nothing is left.")

    def handle(self, *args, idle, burst, **options):
        if not (url := os.environ.get("SHOP_REDIS_URL")):
            raise CommandError("Set SHOP_REDIS_URL to the address of your Redis.")
        import redis

        client, me = redis.Redis.from_url(url), f"{socket.gethostname()}-{os.getpid()}"
        try:
            client.xgroup_create(STREAM, GROUP, id="0", mkstream=True)
        except redis.ResponseError as error:
            if "BUSYGROUP" not in str(error):
                raise

        while True:
            # A new entry must not pass one that a dead consumer has left unacknowledged.
            if client.xpending(STREAM, GROUP)["pending"]:
                entries = self.take_over(client, me, idle)
            elif read := client.xreadgroup(GROUP, me, {STREAM: ">"}, 100, None if burst else 2000):
                entries = read[0][1]
            elif burst:
                return
            else:
                continue
            for entry_id, fields in entries:
                consume(tasks.change_email, fields.get(b"data"), source=STREAM, offset=entry_id)
                client.xack(STREAM, GROUP, entry_id)

    def take_over(self, client, me, idle):
        entries = client.xautoclaim(STREAM, GROUP, me, int(idle * 1000), count=100)[1]
        if not entries:
            time.sleep(0.5)
        return entries
