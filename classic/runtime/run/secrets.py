"""Run folders get shared, so the settings recorded in them hold no token, key or password."""

import os
import re
from typing import Any

REDACTED = "<redacted>"

_NAME = (
    r"(?:[\w-]*(?:(?:api|access|private|license|signing)[_-]?key|secret|passw(?:or)?d|passphrase|credential|cookie)[\w-]*"
    r"|(?:[\w-]*[_-])?(?:authorization|auth|pwd|pass|jwt|dsn|session[_-]?id))"
)
_TOKEN_NAME = r"(?![\w-]*(?:[eb]os|pad|unk|sep|stop)_token)[\w-]*token"
_PATTERNS = [
    re.compile(rf'("(?:{_NAME}|{_TOKEN_NAME})"\s*:\s*")(?:[^"\\]|\\.)+', re.IGNORECASE),  # in JSON
    re.compile(rf"([?&](?:{_NAME}|{_TOKEN_NAME}|key|sig|signature)=)[^&\s\"]+", re.IGNORECASE),  # in a query
    re.compile(r"(://)[^/@\s\"]+(?=@)"),  # before a URL's host
    re.compile(r"()\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_[A-Za-z0-9]{30,})"),
]
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|API_KEY|ACCESS_KEY|SECRET|SECRET_KEY|PASSWORD)$")
_SHORTEST_SECRET = 12


def redact(setting: Any) -> Any:
    """A setting's value, without what is named or shaped like a secret, or is one in the environment."""
    if isinstance(setting, list):
        return [redact(each) for each in setting]
    if not isinstance(setting, str):
        return setting
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_VARIABLE.search(name):
            setting = setting.replace(value, REDACTED)
    for pattern in _PATTERNS:
        setting = pattern.sub(rf"\1{REDACTED}", setting)
    return setting
