"""Takes secrets out of other programs' text before it is shown or kept."""

import os
import re

_HIDDEN = "***"
_SECRET_VARIABLE = re.compile(r"SECRET|PASSWORD|(TOKEN|_KEY|_KEY_ID)$", re.IGNORECASE)
_SHORTEST_SECRET = 8  # a shorter value, such as 1 or true, is a switch
_URL_USER = re.compile(r"(://)\S*(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)\S+")
# As in a shell's command, or in the list of words that Paddle's launcher prints.
_SECRET_FLAG = re.compile(r"""(--[\w-]*(?:api.key|password|secret|proxy)['"]?[=,\s]+['"]?)[^\s'"]+""")


def redact(text: str) -> str:
    """Without the passwords and signatures of URLs, and the values of flags and variables that are named as secrets."""
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, _HIDDEN)
    for pattern in (_URL_USER, _URL_QUERY, _SECRET_FLAG):
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    return text
