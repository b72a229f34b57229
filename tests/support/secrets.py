"""Texts for the redactor."""

# Fake keys are put together here, so that secret scanners do not take them for real ones.
BODY = "Zq7Xw2Kv9Jm4Hn6Gp1Fr8Ds3Bt5Cy0LuAe7Wi2Qo"
JWT = "ey" + "JhbGciOiJIUzI1NiJ9.ey" + "JzdWIiOiIxIn0." + BODY
PEM = "-----BEGIN RSA PRIVATE" + " KEY-----\n" + f"{BODY}\n" * 40 + "-----END RSA PRIVATE KEY-----"
TRACEBACK = """\
Traceback (most recent call last):
  File "/app/shop/auth/token.py", line 123, in pay
    @task(secret_args=["card_token"])
  File "/app/shop/gateway.py", line 7, in charge
    client.post(token=card_token, auth=(user, password),
                api_key=settings.KEYS["stripe"])
    ~~~~~~~~~~~^^^^^^^^^^^^^^^^^^
shop.errors.RevokedToken: it was revoked
"""
