"""When an effect that sends mail counts as not performed, and what is noted about recipients."""

import json
import smtplib
import socket
import struct
from functools import partial
from types import SimpleNamespace

import django
import pytest
from anymail.backends import mailjet
from django.core import mail
from django.core.mail.backends import smtp

from django_deadletter.models import DeadLetter, Effect, Job
from tests.support.failures import serving, state_after
from tests.support.stand_ins import HANG_UP, MailServer, WebServer, write_certificate

pytestmark = pytest.mark.usefixtures("policy", "script")

ANN, BOB = "ann@example.com", "bob@example.org"
MAILER = {"alias": "default"} if django.VERSION >= (6, 1) else {}


def over_smtp(server, **options):
    login = {"username": "shop", "password": "password"}
    return smtp.EmailBackend(host="localhost", port=server.port, **login, **options, **MAILER)


def send(connection, *mails):
    """Send one mail to each list of recipients, as `send_mass_mail` does."""
    messages = [mail.EmailMessage("Your order", "Paid", "shop@example.com", to) for to in mails]
    return connection.send_messages(messages)


@pytest.mark.parametrize("step", ["greeting", "auth", "cgfz", "mail", "rcpt", "data", "."])
def test_a_refusal_at_any_step_of_the_only_mail_is_not_performed(step):
    with MailServer({step: 450}) as server:
        assert state_after(lambda: send(over_smtp(server), [ANN])) == "not_performed"
    assert (server.mails, Job.objects.get().state) == (0, "scheduled")


@pytest.mark.parametrize(
    ("step", "state"), [("greeting", "not_performed"), ("rcpt", "not_performed"), (".", "started")]
)
def test_hanging_up_leaves_doubt_only_once_the_message_has_left(step, state):
    with MailServer({step: HANG_UP}) as server:
        assert state_after(lambda: send(over_smtp(server), [ANN])) == state


def hang_up(sock, *args):
    sock.shutdown(socket.SHUT_RDWR)


def reset(sock, *args):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def stay_silent(sock, *args):
    while sock.recv(4096):
        pass


@pytest.mark.parametrize("use_ssl", [False, True])
@pytest.mark.parametrize("handler", [hang_up, reset, stay_silent])
def test_a_server_that_never_greets_is_not_performed_and_is_retried(handler, use_ssl):
    with serving(handler) as port:
        connection = over_smtp(SimpleNamespace(port=port), use_ssl=use_ssl, timeout=0.1)
        assert state_after(lambda: send(connection, [ANN])) == "not_performed"
    assert Job.objects.get().state == "scheduled"


@pytest.mark.parametrize("step", ["mail", "rcpt", "."])
def test_a_refusal_of_the_second_mail_leaves_doubt(step):
    with MailServer({step: 450}, after=1) as server:
        assert state_after(lambda: send(over_smtp(server), [ANN], [BOB])) == "started"
    assert (server.mails, DeadLetter.objects.get().category) == (1, "effect_in_doubt")


def test_a_bad_answer_to_quit_leaves_doubt():
    def send_and_quit():
        with smtplib.SMTP("127.0.0.1", server.port, "shop") as client:
            client.sendmail("shop@example.com", [ANN], "Paid")

    with MailServer({"quit": 421}) as server:
        assert (state_after(send_and_quit), server.mails) == ("started", 1)


@pytest.mark.parametrize(("after", "state"), [(0, "not_performed"), (1, "started")])
def test_mails_are_seen_inside_tls(tmp_path, monkeypatch, after, state):
    certificate = write_certificate(tmp_path / "localhost.pem")
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    with MailServer({".": 451}, after, certificate) as server:
        assert state_after(lambda: send(over_smtp(server, use_tls=True), [ANN], [BOB])) == state
    assert server.mails == after


def test_a_mail_before_the_effect_on_the_same_connection_does_not_count():
    with MailServer({"rcpt": 450}, after=1) as server, over_smtp(server) as connection:
        send(connection, [ANN])
        assert state_after(lambda: send(connection, [BOB])) == "not_performed"


@pytest.mark.parametrize(
    ("refusals", "note"),
    [({}, ""), ({"rcpt to:<bob": 550}, "recipients refused: b***@example.org (550)")],
)
def test_the_recipients_that_were_refused_are_noted(refusals, note):
    with MailServer(refusals) as server:
        assert state_after(lambda: send(over_smtp(server), [ANN, BOB])) == "done"
    assert Effect.objects.get().note == note


@pytest.fixture
def over_mailjet(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    backend = partial(mailjet.EmailBackend, api_key="fake", secret_key="fake", **MAILER)
    return lambda server: backend(api_url=server.url)


def sent_to_ann(status):
    results = [{"Status": "success", "To": [{"Email": ANN, "MessageID": 1}]}]
    return status, {}, json.dumps({"Messages": results}).encode()


THROTTLED = 429, {}, b'{"ErrorCode": "slow-down"}'


@pytest.mark.parametrize(
    ("answers", "state"),
    [
        ([THROTTLED], "not_performed"),
        ([sent_to_ann(200), THROTTLED], "started"),
        ([sent_to_ann(400), THROTTLED], "started"),
    ],
    ids=["none sent", "one sent", "one sent in part"],
)
def test_anymail_is_not_performed_only_if_none_of_a_batch_was_sent(over_mailjet, answers, state):
    with WebServer(*answers) as server:
        assert state_after(lambda: send(over_mailjet(server), [ANN, BOB], [BOB])) == state
    assert server.requests == len(answers)


def test_the_recipients_that_anymails_provider_refused_are_noted(over_mailjet):
    with WebServer(sent_to_ann(400)) as server:
        assert state_after(lambda: send(over_mailjet(server), [ANN, BOB])) == "done"
    assert Effect.objects.get().note == "recipients refused: b***@example.org (failed)"
