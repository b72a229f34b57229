"""What the stand-in provider does in a chaos run, and its own record of that."""

import threading
import time

from provider.service import Answer, refusal

from . import plan


class Books:
    """Charges honour their key. All else is done as often as it is asked for."""

    def __init__(self):
        # The resource, the `ref` and any amount of everything that it has done.
        self.done = []
        self._lock = threading.Lock()
        self._keys = set()
        self._asked = set()
        self._voided_at = {}
        self._first_notice = None

    def call(self, resource, data, api_key, key):
        with self._lock:
            if resource == "search":
                return Answer(200, {"id": key} if key in self._keys else {})
            if data["began"] <= self._voided_at.get(key, 0):
                return refusal(409, "voided")
            if resource == "notice" and self._is_down():
                return refusal(503, "down")
            flaw = "" if (resource, data["ref"]) in self._asked else data["flaw"]
            self._asked.add((resource, data["ref"]))
            if resource == "confirmation":
                return refusal(429, flaw) if flaw == "second_refused" else Answer(200, {})
            flaw = flaw.replace("second_refused", "")
            if flaw == "refused":
                return refusal(429, flaw)
            if flaw != "request_lost" and not (resource == "charge" and key in self._keys):
                self._keys.add(key)
                self.done.append((resource, data["ref"], data.get("amount")))
            return refusal(500, flaw) if flaw else Answer(200, {"id": key})

    def _is_down(self):
        self._first_notice = self._first_notice or time.monotonic()
        return (time.monotonic() - self._first_notice) % (plan.DOWN + plan.UP) < plan.DOWN

    def happened(self, key):
        """For a person in doubt. A no stays true: a request that is still on its way is refused."""
        with self._lock:
            if key not in self._keys:
                self._voided_at[key] = time.time()
            return key in self._keys
