"""Tasks that are as careless with their secrets as they can be."""

import logging
import os
import signal
import time
from urllib.parse import quote

from django_deadletter import current_job, effect, errors, task

# Only a job's own log hears it. A project's handlers get what the project logs as it is.
logger = logging.getLogger("careless")
logger.propagate = False

# Only the job's arguments can give these away: no name or shape does.
DECLARED = {"phrase": "zqdeclared/Walrus Tuba+81", "wallet": "zqwallet-Heron-Oboe-27"}
NAMED = {"password": "zqpositional-Lemur-Harp-33", "api_key": "zqdeep-Otter-Flute-64"}
# These are in no argument.
RECOGNISABLE = {
    "url": "zqurl-Bison-Viola-19",
    "query": "zqquery-Crane-Cello-52",
    "bearer": "zqbearer0Moose0Banjo0750",
    "returned": "zqreturned-Gecko-Organ-48",
    "metadata": "zqmetadata-Tapir-Piano-96",
    "address": "zqaddress.egret",
    "card": "4242424242424242",
}


def enqueue(ending, number):
    return careless.enqueue(
        number,
        NAMED["password"],
        DECLARED["phrase"],
        wallet={"cards": [DECLARED["wallet"]]},
        options={"accounts": [{"api_key": NAMED["api_key"]}]},
        link=f"//link.test/?from={quote(DECLARED['phrase'])}",
        ending=ending,
    )


def gossip(password, phrase, wallet, options):
    return (
        f"saw {phrase} and {wallet} and {password} and {options['accounts'][0]['api_key']} "
        f"at https://shop:{RECOGNISABLE['url']}@pay.example/{quote(phrase)}"
        f"?token={RECOGNISABLE['query']} with Bearer {RECOGNISABLE['bearer']} "
        f"for {RECOGNISABLE['address']}@example.com and {RECOGNISABLE['card']}"
    )


def precheck(password, phrase, wallet, options, **others):
    raise ValueError(gossip(password, phrase, wallet, options))


@task(
    secret_args=["phrase", "wallet"],
    idempotency_key="{number}:{phrase}:{password}:{options}",
    precheck=precheck,
    keep_log=True,
    max_attempts=2,
    timeout=3,
)
def careless(number, password, phrase, *, wallet, options, link, ending):
    text = gossip(password, phrase, wallet, options)
    value = {"text": text, "client_secret": RECOGNISABLE["returned"], phrase: 1}
    # This one repeats no declared secret, so only recognition protects it.
    milder = {"said": gossip(password, "", "", options), "password": RECOGNISABLE["returned"]}
    current_job().save_checkpoint(value if number % 2 else milder)
    effect("loud", lambda key: value)
    effect(f"mail {RECOGNISABLE['address']}@example.com", lambda key: milder)
    logger.info("%s %r", text, value)
    match ending:
        case "returns":
            return value if number % 2 else milder
        case "returns what cannot be stored":
            return {phrase: {password: object()}}
        case "skips":
            raise errors.Skip(text)
        case "retries":
            raise errors.Transient(text, reason=text)
        case "doubts":
            effect("unsure", lambda key: fail(text))
        case "fails in a group":
            raise ExceptionGroup(text, [KeyError(text), OSError(2, text, link)])
        case "exits":
            raise SystemExit(text)
        case "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hangs":
            time.sleep(600)
    return fail(text)


def fail(text):
    try:
        raise KeyError(text) from ValueError(text.encode())
    except KeyError as cause:
        error = RuntimeError(text, {"detail": text})
        error.add_note(text)
        raise error from cause


class Metadata:
    """As if it kept the request that the job came from."""

    def capture(self, task):
        self.calls = getattr(self, "calls", 0) + 1
        path = f"/pay/{quote(DECLARED['phrase'])}" if self.calls % 2 else "/pay/"
        return {"path": path, "session_key": RECOGNISABLE["metadata"]}
