"""Secrets that nobody declared, secrets that are handed on, and keys that would give one away."""

import json
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from django_deadletter import current_job, effect, enqueue_many, errors, task
from django_deadletter.models import DeadLetter, Effect, Job
from django_deadletter.monitoring.inspection import export
from django_deadletter.payloads.arguments import Arguments, without_secrets
from django_deadletter.payloads.redaction import MASK, pairs, shapes
from django_deadletter.policy import guessable
from django_deadletter.services import casework, redacted
from django_deadletter.services.edit import editing
from django_deadletter.testing import run_jobs
from tests.payloads.test_encryption import CARD, dump, rekey
from tests.support import inline, letters
from tests.support.secrets import BODY, JWT, PEM
from tests.testapp import tasks

SECRET = "otter-velvet-9052"
PIN = "482913"


@task(secret_args=["pin", "long"])
def verify(user, pin, long=BODY):
    return tasks.script.pop(0)(pin)


def stored(result):
    job = Job.objects.get(pk=getattr(result, "id", result))
    return Arguments.load(job.payload, job.secrets)


def override(settings, task, **options):
    settings.DEADLETTER = {"OVERRIDES": {task.module_path: options}}


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        (
            {"to": "a@b.example", "x": [{"apiKey": SECRET}]},
            {"to": "a@b.example", "x": [{"apiKey": MASK}]},
        ),
        ([["Authorization", SECRET], ["Accept", "*"]], [["Authorization", MASK], ["Accept", "*"]]),
        (f"postgres://shop:{SECRET}@db/shop", f"postgres://{MASK}@db/shop"),
        (f"https://shop.example/?token={SECRET}&a=1", f"https://shop.example/?token={MASK}&a=1"),
        (json.dumps({"password": SECRET}), json.dumps({"password": MASK})),
        (
            {"password": SECRET, "text": f"It is {SECRET}."},
            {"password": MASK, "text": f"It is {MASK}."},
        ),
        ({JWT: 1}, {MASK: 1}),
        ("4242 4242 4242 4242", "************4242"),
    ],
)
def test_a_recognised_secret_is_encrypted_and_then_erased_and_the_rest_stays(db, value, kept):
    result = tasks.echo.enqueue(value)
    assert Arguments.load(Job.objects.get().payload).args == [kept]
    assert (stored(result).args, stored(result).secret) == ([value], {})

    (result,) = run_jobs()

    assert (result.return_value, result.args, Job.objects.get().secrets) == (value, [kept], "")
    assert not any(secret in dump() for secret in (SECRET, JWT, "4242 4242"))


def test_an_argument_is_recognised_by_its_parameter_and_so_is_its_echo(db):
    result = tasks.scripted.enqueue(7, f"/login/{SECRET}", password=SECRET, page_token="7")
    assert SECRET not in dump()
    assert stored(result).kwargs == {"password": SECRET, "page_token": "7"}
    assert Arguments.load(Job.objects.get().payload).args == [7, f"/login/{MASK}"]


@pytest.mark.parametrize(
    "kwargs",
    [
        {"reset_password": True, "token": None, "api_key": "", "credentials": {}},
        {"to": "alex@example.com", "max_tokens": 5, "id": 4242424242424242, "x": float("nan")},
    ],
)
def test_a_job_with_no_secret_does_not_depend_on_a_key(settings, script, kwargs):
    script.append(kwargs)
    tasks.scripted.enqueue(**kwargs)
    settings.SECRET_KEY = "another"
    assert run_jobs()[0].status == "SUCCESSFUL"
    assert '"!' not in json.dumps(list(Job.objects.values_list("secrets", "result")))


class KeepsASession:
    def capture(self, task):
        return {"tenant": "acme", "sessionid": SECRET}


def test_other_values_are_encrypted_and_pages_show_all_but_their_secrets(settings, script):
    settings.DEADLETTER = {"MIDDLEWARE": [f"{__name__}.KeepsASession"]}
    grant, shown = {"access_token": SECRET, "ttl": 60}, {"access_token": MASK, "ttl": 60}

    def logs_in():
        if not (job := current_job()).checkpoint:
            job.save_checkpoint(effect("login", lambda key: grant))
            raise errors.Transient
        return [effect("login", str), job.checkpoint, job.metadata]

    script += [logs_in] * 2
    tasks.scripted.enqueue()
    inline.run_once()
    assert SECRET not in dump()
    values = redacted.values_of(job := Job.objects.get(), 1000)
    assert (values["checkpoint"], values["metadata"]["tenant"]) == (shown, "acme")
    assert redacted.effects_of(job, Effect.objects.all(), 1000)[0]["result"] == shown

    assert run_jobs()[0].return_value == [grant, grant, KeepsASession().capture(None)]
    assert SECRET not in dump()


def test_what_stays_of_a_value_needs_neither_the_key_nor_the_jobs_secrets(settings):
    arguments = Arguments.load(*Arguments([], {"card": CARD, "iban": SECRET}).dump(["card"]))
    text = arguments.protect(json.dumps({"id": 7, "from": CARD, "to": SECRET}))
    settings.SECRET_KEY = "another"
    assert json.loads(without_secrets(text)) == {"id": 7, "from": MASK, "to": MASK}
    assert without_secrets('{"id":7}') == arguments.protect('{"id":7}') == '{"id":7}'


def test_an_edit_keeps_a_recognised_secret_encrypted_and_a_reveal_tells_when_it_is_gone(script):
    script += [ValueError(), None]
    tasks.scripted.enqueue(to={"iban": SECRET, "name": "Alx"})
    run_jobs()
    letter, lead = DeadLetter.objects.get(), letters.person()
    lead.is_superuser = True
    edit = editing.Edit(letter.pk, letter.revision, {"to": {"iban": MASK, "name": "Alex"}})
    editing.edit(edit, user=lead, reason="a typo")

    revealed = casework.reveal(letter, user=lead, reason="to check")
    assert (revealed.arguments["to"], revealed.is_complete) == (
        {"iban": SECRET, "name": "Alex"},
        True,
    )
    assert SECRET not in dump()

    letters.replay(lead)
    run_jobs()
    assert not casework.reveal(letter, user=lead, reason="to check").is_complete


PIECES = st.sampled_from(
    [
        *("password", "api key", "key", "Card number", "name", "x", "Bearer", BODY, JWT, PEM),
        *(
            "=",
            ":",
            "=>",
            ":=",
            "%3D",
            ">",
            "</",
            ",",
            '"',
            "'",
            "\\",
            " ",
            "\n",
            "--",
            "?",
            "(",
            ")",
            "]",
        ),
        *('", "', '("', "4242 4242 4242 4242", "sk_" + "live_abcdef", "://a:b@"),
    ]
)


@given(st.lists(PIECES, max_size=4), PIECES, st.lists(PIECES, max_size=4))
def test_the_quick_search_agrees_with_the_full_one(before, last, after):
    for name in ("", "password", "?key", "api key", "--token"):
        text = "".join([*before, name, *after, last])
        assert (pairs.is_in(text), shapes.is_in(text)) == (
            any(pairs.find(text)),
            any(shapes.find(text)),
        )


@pytest.mark.parametrize("word", ["eyJ" + "a" * 10, "xoxb-" + "1" * 10, "pin=1234", "Bearer a1b"])
def test_the_shortest_secrets_are_not_taken_for_ordinary_words(word):
    assert Arguments([], {"note": "daily"}).dump()[1] == ""
    payload, secrets = Arguments([], {"note": word}).dump()
    assert word not in payload and Arguments.load(payload, secrets).kwargs == {"note": word}


@pytest.mark.parametrize("pattern", [r"ACME-\d+", r"^ACME-\d+$"])
def test_a_projects_pattern_finds_a_short_secret_beside_other_text(settings, pattern):
    settings.DEADLETTER = {"SECRET_PATTERNS": [pattern]}
    assert Arguments([], {"note": "daily", "ref": "none"}).dump()[1] == ""
    assert "ACME-1" not in Arguments([], {"note": "daily", "ref": "ACME-1"}).dump()[0]


def test_rekey_encrypts_what_was_left_in_clear_and_erases_it_for_finished_jobs(script):
    def fails_later():
        effect("login", lambda key: 1)
        raise letters.outage()

    value = {"n": 1, "api_key": SECRET}
    script += [lambda: effect("login", lambda key: 1), fails_later]
    done, dead = tasks.scripted.enqueue(), tasks.scripted.enqueue()
    run_jobs()
    clear = json.dumps({"args": [], "kwargs": {"config": value, "note": SECRET}})
    Job.objects.update(payload=clear, original_payload=clear, metadata=json.dumps(value))
    Job.objects.filter(pk=done.id).update(result=json.dumps(SECRET))
    Effect.objects.update(result=json.dumps(value))

    assert rekey()["protected"] == 4

    assert SECRET not in dump()
    done = tasks.scripted.get_result(done.id)
    assert (done.kwargs["config"], done.return_value) == ({"n": 1, "api_key": MASK}, SECRET)
    assert Job.objects.filter(secrets="", original_secrets="", metadata__contains='{"n":1').exists()
    assert [e.result.startswith("!") for e in Effect.objects.order_by("pk")] == [False, True]
    assert "protected" not in rekey()
    script.append(lambda: [effect("login", str), current_job().metadata])
    letters.replay(letters.person())
    assert stored(dead).kwargs == {"config": value, "note": SECRET}
    assert run_jobs()[0].return_value == [value, value]


def test_rekey_encrypts_a_secret_that_was_declared_after_its_job_was_stored(settings, db):
    result = tasks.echo.enqueue(CARD)
    override(settings, tasks.echo, secret_args=["value"])
    rekey()
    assert (CARD in dump(), stored(result).secret) == (False, {"value": CARD})


@pytest.mark.parametrize(
    "hand_on",
    [
        lambda card: tasks.scripted.enqueue(n=7, value=card),
        lambda card: tasks.scripted.enqueue(n=7, value={"n": 7, "a": [card]}),
        lambda card: enqueue_many(tasks.scripted, [{"n": 7, "value": f"Charge {card} now"}]),
    ],
)
def test_a_declared_secret_stays_one_in_the_jobs_that_its_handler_enqueues(script, hand_on):
    script += [hand_on, lambda: tasks.scripted.enqueue(again=CARD) and 1 / 0, ValueError(CARD)]
    tasks.with_secret.enqueue(7, CARD)

    _, child, grandchild = run_jobs()

    assert (list(stored(child).secret), stored(grandchild).secret) == (["value"], {"again": CARD})
    exported = list(export.records(list(DeadLetter.objects.values_list("pk", flat=True))))
    assert (len(exported), CARD in dump() + repr(exported)) == (2, False)


def test_a_recognised_secret_that_is_handed_on_stays_recognised_and_no_more(script):
    script += [lambda: tasks.scripted.enqueue(text=f"Use {SECRET} today").id, ValueError(SECRET)]
    tasks.scripted.enqueue(password=SECRET)

    _, child = run_jobs()

    assert (child.kwargs, stored(child).secret) == ({"text": f"Use {SECRET} today"}, {})
    assert redacted.arguments_of(Job.objects.get(pk=child.id), 100) == {"text": f"Use {MASK} today"}
    assert SECRET not in dump()


def test_the_ids_in_a_declared_dictionary_can_be_another_jobs_key(script):
    script += [lambda event: tasks.keyed.enqueue(event["order"], note=event["n"]).id, "ran"]
    tasks.with_secret.enqueue(7, {"order": 123456, "n": 2, "pin": PIN})
    _, child = run_jobs()
    assert (child.return_value, child.kwargs) == ("ran", {"note": 2})


def hashed(user, pin, long):
    return sha256(str(pin).encode()).hexdigest()


@pytest.mark.parametrize(
    ("options", "pin"),
    [
        ({"idempotency_key": "verify:{user}:{pin}"}, PIN),
        ({"unique_key": "{pin:08}"}, int(PIN)),
        ({"ordering_key": "{long:.3}{pin}"}, PIN),
        ({"concurrency_key": "{pin[cvv]}"}, {"cvv": "123", "id": 1}),
        ({"idempotency_key": "{pin}"}, "4242 4242 4242 4242"),
        ({"idempotency_key": hashed}, PIN),
        ({"idempotency_key": lambda user, pin, long: {PIN: pin}[pin]}, PIN),
        ({"tags": hashed}, PIN),
    ],
)
def test_a_key_from_a_guessable_secret_is_refused_before_anything_is_stored(
    settings, db, options, pin
):
    override(settings, verify, **options)
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` .* can be guessed") as refusal:
        verify.enqueue(7, pin)
    assert (Job.objects.count(), PIN in str(refusal.value)) == (0, False)


@pytest.mark.parametrize(
    ("options", "pin"),
    [
        ({"idempotency_key": "{pin}"}, BODY),
        ({"idempotency_key": "{long}:{pin}"}, PIN),
        ({"idempotency_key": "{user}", "tags": lambda user, **_: f"user {user}"}, PIN),
        ({"idempotency_key": "{pin[id]}"}, {"cvv": "123", "id": 1}),
        ({"idempotency_key": lambda user, pin, long: user if pin else None}, PIN),
        ({"idempotency_key": lambda user, pin, long: {PIN: "voucher 7"}[pin]}, PIN),
        ({"idempotency_key": lambda user, pin, long: pin[-4:]}, "4242424242424242"),
        ({"idempotency_key": "{user}", "tags": ["{pin}", lambda pin, **_: f"pin {pin}"]}, PIN),
    ],
)
def test_a_key_that_gives_no_secret_away_is_kept(settings, db, options, pin):
    override(settings, verify, **options)
    verify.enqueue(int(PIN), pin)
    assert Job.objects.get().key_digest


def test_a_guessable_secret_cannot_become_the_key_of_the_next_job(script):
    script.append(lambda pin: tasks.keyed.enqueue(pin))
    verify.enqueue(7, PIN)
    (result,) = run_jobs()
    assert "can be guessed" in result.errors[0].traceback


def test_a_name_is_guessable_by_the_secrets_in_it():
    names = [f"sms {PIN}", f"order {PIN}0", f"{BODY} {PIN}", "line 123"]
    assert [guessable.is_in_text(name, [PIN, BODY, 123]) for name in names] == [True] + [False] * 3
