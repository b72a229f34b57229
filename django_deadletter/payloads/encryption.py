"""
Encryption at rest, for secret arguments and for other stored values that hold a secret.

An encrypted text is PREFIX and a Fernet token. A space and a readable copy may follow, in which the
secrets are masked. That copy needs no key, and it is what stays when the secrets are erased.
"""

from base64 import urlsafe_b64encode
from string import ascii_letters, digits
from typing import TYPE_CHECKING

from django.conf import settings
from django.utils.crypto import salted_hmac

from ..core.conf import cached_until_settings_change, config
from ..errors import UnknownTask

if TYPE_CHECKING:
    from cryptography.fernet import MultiFernet

# This marks an encrypted text. No JSON starts with it.
PREFIX = "!"
# The salt is part of every stored secret's key, so it can never change.
_SALT = "django_deadletter.encryption"


@cached_until_settings_change
def _fernet() -> "MultiFernet":
    # The import is late because it takes memory in every process, and few tasks need it.
    from cryptography.fernet import Fernet, MultiFernet

    # The first key encrypts and all decrypt, so a project can move from SECRET_KEY to its own.
    secrets = [*config().ENCRYPTION_KEYS, settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
    keys = (salted_hmac(_SALT, "", secret, algorithm="sha256").digest() for secret in secrets)
    return MultiFernet([Fernet(urlsafe_b64encode(key)) for key in keys])


def is_encrypted(text: str) -> bool:
    return text.startswith(PREFIX)


def encrypt(text: str, readable: str = "") -> str:
    encrypted = PREFIX + _fernet().encrypt(text.encode()).decode()
    return f"{encrypted} {readable}" if readable else encrypted


def readable_copy(text: str) -> str:
    """Return the masked copy that is stored with an encrypted text, or "" if it has none."""
    return text.partition(" ")[2]


def readable_copy_sql(column: str) -> str:
    """Return the SQL for `readable_copy`, which leaves an unencrypted JSON object as it is."""
    return f"ltrim({column}, '{PREFIX}-_= {ascii_letters}{digits}')"


def decrypt(text: str) -> str:
    """Return the clear text. Without the key, raise `UnknownTask`: the next deploy may have it."""
    from cryptography.fernet import InvalidToken

    try:
        return _fernet().decrypt(text.removeprefix(PREFIX).partition(" ")[0]).decode()
    except (InvalidToken, ValueError):
        raise UnknownTask(
            "The job's secrets cannot be decrypted with any key that this code has. They are kept "
            "as they were: put the old key in SECRET_KEY_FALLBACKS or ENCRYPTION_KEYS.",
            reason="cannot_decrypt",
        ) from None
