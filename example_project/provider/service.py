"""What the provider does. Its charges and errors are shaped like Stripe's."""

import re
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

API_KEY = "sk_test_example"
MODES = ("healthy", "outage", "flaky", "throttled", "expired_key", "slow", "corrupt")


@dataclass(frozen=True)
class Answer:
    status: int
    body: dict[str, Any]
    headers: dict[str, str] = field(default_factory=dict)
    delay: float = 0


def refusal(status: int, code: str, headers: dict[str, str] | None = None) -> Answer:
    error = {"type": code, "code": code, "message": code.replace("_", " ").capitalize()}
    return Answer(status, {"error": error}, headers or {})


@dataclass(frozen=True)
class Fault:
    mode: str = "healthy"
    retry_after: str = ""
    delay: float = 30


class Service:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._faults: dict[str, Fault] = {}
        self._charges: dict[str, tuple[dict[str, Any], Answer]] = {}
        self._refunds: dict[str, Answer] = {}
        self._requests: Counter[str] = Counter()
        self._lost_answers: Counter[str] = Counter()
        self._done: Counter[str] = Counter()
        self._charged: Counter[str] = Counter()
        self._recipients: Counter[str] = Counter()

    def switch(self, mode: str, only: str = "", retry_after: str = "", delay: float = 30) -> None:
        """Misbehave for every request, or `only` for those with this text in one of its values."""
        if mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}")
        retry_after = str(retry_after) or ("1" if mode == "throttled" else "")
        with self._lock:
            if not only:
                self._faults.clear()
            self._faults[str(only)] = Fault(mode, retry_after, float(delay))

    def counts(self) -> dict[str, dict[str, int]]:
        """What was asked for, what was really done, and each address's charges and mail."""
        with self._lock:
            return {
                "requests": dict(self._requests),
                "done": dict(self._done),
                "charged": dict(self._charged),
                "recipients": dict(self._recipients),
            }

    def call(self, resource: str, data: dict[str, Any], api_key: str, key: str) -> Answer:
        with self._lock:
            self._requests[resource] += 1
            matching = [only for only in self._faults if only in str(list(data.values()))]
            fault = self._faults[max(matching, key=len)] if matching else Fault()
            wait = {"Retry-After": fault.retry_after} if fault.retry_after else {}
            if fault.mode == "outage":
                return refusal(503, "service_unavailable", wait)
            if fault.mode == "throttled":
                return refusal(429, "rate_limit", wait)
            if fault.mode == "expired_key" or api_key != API_KEY:
                return refusal(401, "api_key_expired")
            match resource:
                case "charges":
                    answer = self._charge(data, key)
                case "refunds":
                    answer = self._refunds.get(key) or self._create("refunds")
                    if key:
                        self._refunds[key] = answer
                case "mail":
                    answer = self._mail(data)
                case "invoices":
                    document = "\0" if fault.mode == "corrupt" else f"%PDF {data.get('order')}"
                    answer = self._create("invoices", document=document)
                case "parcels":
                    answer = self._create("parcels")
                case _:
                    answer = refusal(404, "resource_missing")
            # The work is done, but the first two answers for each key are lost on the way.
            if fault.mode == "flaky" and key and self._lost_answers[key] < 2:
                self._lost_answers[key] += 1
                return refusal(503, "service_unavailable")
        # The work is done and only its answer is late, which is what makes a time-out dangerous.
        delay = fault.delay if fault.mode == "slow" else 0
        return Answer(answer.status, answer.body, delay=delay)

    def _charge(self, data: dict[str, Any], key: str) -> Answer:
        if key in self._charges:
            first, answer = self._charges[key]
            return answer if data == first else refusal(400, "idempotency_error")
        if not data.get("source"):
            return refusal(400, "parameter_missing")
        if data["source"] == "tok_declined":
            answer = refusal(402, "card_declined")
        else:
            self._charged[str(data.get("receipt_email", ""))] += 1
            answer = self._create("charges", object="charge")
        if key:
            self._charges[key] = data, answer
        return answer

    def _mail(self, data: dict[str, Any]) -> Answer:
        """Like most mail services it knows no idempotency key: two requests send two mails."""
        address = str(data.get("to"))
        if not re.fullmatch(r"[^@\s]+@[^@\s]+", address):
            return refusal(422, "invalid_recipient")
        self._recipients[address] += 1
        return self._create("mail")

    def _create(self, resource: str, **fields: str) -> Answer:
        self._done[resource] += 1
        return Answer(200, {"id": f"{resource}_{self._done[resource]}", **fields})
