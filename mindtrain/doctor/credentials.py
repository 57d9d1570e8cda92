"""Keeping credentials out of a report that will be pasted in public."""

import os
import re
from typing import Any

from mindtrain.errors import without_url_secrets

_SECRET_NAME = re.compile(r"(^|_)(KEY|APIKEY|SECRET|TOKEN|PASSWORD|PASSWD|AK|SK)(_|$)", re.IGNORECASE)
# A hub token is usually kept in a file, so no variable tells its value.
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
# Values such as these are switches, and hiding them would garble the report.
_SWITCH = re.compile(r".{0,3}|true|false", re.IGNORECASE)


def without_credentials(value: Any) -> Any:
    """Clean every text in a report. Another program's error may quote anything that it was given."""
    if isinstance(value, dict):
        return {key: without_credentials(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_credentials(item) for item in value]
    if not isinstance(value, str):
        return value
    secrets = {text.strip() for name, text in os.environ.items() if _SECRET_NAME.search(name)}
    # The longest goes first, because one secret may contain another.
    for secret in sorted(secrets, key=len, reverse=True):
        if not _SWITCH.fullmatch(secret):
            value = value.replace(secret, "***")
    return without_url_secrets(_HUB_TOKEN.sub("***", value))
