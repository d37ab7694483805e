"""Remove passwords, tokens and signatures from the addresses in a text, before it is shown."""

import re

_HIDDEN = "***"
# In `scheme://user:password@host`, a password may hold an unescaped `/` or `@`, so it runs to the
# last `@`. A port before a path, as in `host:80/a@b`, is no password. A Path leaves only one slash.
_PASSWORD = re.compile(r"(?<=\w)(://?)[^\s/:]*:(?!\d{1,5}/)\S{0,2000}@")
# A web address may have a token in place of a user. Azure's `container@account` is no secret.
_TOKEN_AS_USER = re.compile(r"(https?://?)[^\s/@:]+@", re.IGNORECASE)
# A parameter follows `?` or `&` in a query, and `;` in the addresses of Spark Connect and JDBC.
_SECRET_ENDINGS = "signature|credential|token|password|secret|(?:api|access|account)[_-]?key"
_SECRET_PARAMETER = re.compile(
    rf"""([?&;](?:sig|key|pwd|[\w.-]{{0,40}}(?:{_SECRET_ENDINGS}))=)[^\s&;'"<>)]+""", re.IGNORECASE
)


def redact(text: str) -> str:
    """Return the text with `***` for each secret in an address. Hosts and paths stay readable."""
    text = _PASSWORD.sub(rf"\1{_HIDDEN}@", text)
    text = _TOKEN_AS_USER.sub(rf"\1{_HIDDEN}@", text)
    return _SECRET_PARAMETER.sub(rf"\1{_HIDDEN}", text)
