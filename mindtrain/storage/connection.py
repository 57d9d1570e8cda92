"""Requests to OBS through Huawei's SDK: which replies count as success, and what is tried again.

The SDK needs care. It returns most failures instead of raising them, takes any 200 for success, checks no certificate
by default, and looks for keys in a metadata service if it is given a security policy.
"""

import logging
import os
import ssl
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from xml.etree import ElementTree

from mindtrain.errors import InputError, MindtrainError
from mindtrain.heartbeat import note_progress
from mindtrain.storage.credentials import (
    FILE_VARIABLE,
    THE_FILE,
    Credentials,
    credentials_file,
    first_credentials,
    read_credentials,
    unset_variables,
)

logger = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.2
_TRANSIENT_CODES = ("BadDigest", "RequestTimeout", "IncompleteBody", "OperationAborted")
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired")
_BAD_KEY_CODES = (*_EXPIRED_CODES, "InvalidToken", "InvalidAccessKeyId")


class FailedAttempt(Exception):
    """One try at a request failed. `status` is 0 if no whole reply came."""

    def __init__(self, reason: str, status: int = 0, code: str | None = None) -> None:
        super().__init__(reason)
        self.status, self.code = status, code

    @property
    def rejects_keys(self) -> bool:
        return self.status == 403 or self.code in _BAD_KEY_CODES

    @property
    def is_final(self) -> bool:
        """Whether the same request, with the same keys, would fail again."""
        if self.status == 400 and not self.code:
            return False  # A reply to HEAD has no body to give the cause, and neither has one that was cut.
        is_refusal = 300 <= self.status < 500 and self.status not in (408, 429)
        return self.rejects_keys or (is_refusal and self.code not in _TRANSIENT_CODES)


class NotFound(InputError):
    """The bucket, the object or the multipart upload does not exist."""


class Connection:
    """A client for `address`. `key` is the recipe key that gave the address.

    A transient failure is retried for `patience` seconds, and so are rejected keys if a file may bring new ones. Any
    other refusal raises an InputError at once.
    """

    def __init__(self, address: str, key: str, patience: float) -> None:
        self.address, self.key, self.patience = address.rstrip("/"), key, patience
        self.closed = threading.Event()
        """Setting this ends every transfer, so that a failed run does not linger."""
        self.credentials_file = credentials_file()
        self._warned_at, self._renewing = float("-inf"), threading.Lock()
        endpoint = os.environ.get("OBS_ENDPOINT") or os.environ.get("S3_ENDPOINT")
        if missing := ["OBS_ENDPOINT"] * (not endpoint) + unset_variables():
            raise InputError(f"{key}: to reach OBS, set {' and '.join(missing)} in the environment.")
        try:
            self._credentials = first_credentials(patience)
            self._client = _new_client(str(endpoint), self._credentials)
        except ImportError:
            raise InputError(
                f"{key}: OBS needs the `obs` extra, which is the packages esdk-obs-python and python-dotenv."
            ) from None
        except InputError as error:
            raise InputError(f"{key}: {error}") from None

    def _request(self, action: str, send: Callable[[], Any], needs: str | None = None) -> Any:
        """Return the reply once `send` succeeds. `needs` is a field that the body of every true success has."""
        deadline, pause, file_problem = time.monotonic() + self.patience, FIRST_PAUSE_SECONDS, ""
        while not self.closed.is_set():
            try:
                return self._attempt(send, needs)
            except FailedAttempt as failure:
                awaits_keys = failure.rejects_keys and self.credentials_file
                if failure.is_final and not awaits_keys:
                    raise self._refusal(action, failure) from None
                problem = f"{self.key}: cannot {action} in {self.address}: {failure}."
            if awaits_keys:
                problem += f" The keys have expired or lack permission, so put new ones in {THE_FILE}.{file_problem}"
            if time.monotonic() + pause > deadline:
                raise MindtrainError(problem)
            if time.monotonic() - self._warned_at > 60:
                self._warned_at = time.monotonic()
                logger.warning(f"{problem} Trying again.")
            self.closed.wait(pause)
            pause, file_problem = min(2 * pause, 10, self.patience / 4), self._renew_credentials()
        raise MindtrainError(f"{self.key}: the run ended before it could {action} in {self.address}.")

    def _attempt(self, send: Callable[[], Any], needs: str | None = None) -> Any:
        try:
            reply = send()
        except ssl.SSLCertVerificationError as error:
            raise InputError(
                f"{self.key}: the OBS server's certificate is not trusted: {error.verify_message}. "
                "Name a private authority's certificate in SSL_CERT_FILE."
            ) from None
        except (FailedAttempt, FileNotFoundError):
            raise
        except Exception as error:  # The SDK raises bare Exceptions.
            raise FailedAttempt(f"{type(error).__name__}: {error}") from None
        finally:
            note_progress()
        if reply.status >= 300:
            # The server's message is left out, because it can quote the signed request, including the token.
            raise FailedAttempt(f"{reply.status} {reply.errorCode or reply.reason}", reply.status, reply.errorCode)
        if needs and not getattr(reply.body, needs, None):
            raise FailedAttempt("the reply was incomplete")
        return reply

    def _refusal(self, action: str, failure: FailedAttempt) -> InputError:
        problem = f"{self.key}: OBS refused to {action} in {self.address}: {failure}."
        has_expired = failure.code in _EXPIRED_CODES
        if has_expired or (failure.rejects_keys and self._credentials.token):
            problem += (
                f" The temporary keys {'have' if has_expired else 'may have'} expired. Start again with new ones. "
                f"To renew keys while a job runs, keep them in a file, and name it in {FILE_VARIABLE}."
            )
        return (NotFound if failure.status == 404 else InputError)(problem)

    def _renew_credentials(self) -> str:
        """Take up the keys that are now in the file. If it cannot be used, keep the old ones and return the reason."""
        if self.credentials_file:
            with self._renewing:
                try:
                    found = read_credentials(self.credentials_file)
                except InputError as error:
                    return f" At present, {error}"
                if found != self._credentials:
                    self._credentials = found
                    self._client.refresh(found.access_key, found.secret_key, found.token)
                    logger.info(f"Read new keys from {THE_FILE}.")
        return ""


def _new_client(endpoint: str, credentials: Credentials) -> Any:
    from obs import ObsClient

    client = ObsClient(
        access_key_id=credentials.access_key,
        secret_access_key=credentials.secret_key,
        security_token=credentials.token,
        server=endpoint.rstrip("/"),
        is_secure=bool(os.environ.get("OBS_ENDPOINT")) or os.environ.get("S3_USE_HTTPS") != "0",
        path_style=os.environ.get("OBS_PATH_STYLE") == "1",
        ssl_verify=True,
        max_retry_count=0,
        timeout=30,
    )
    # Even with ssl_verify, the SDK's own context trusts no authority and ignores the host's name.
    client.context = ssl.create_default_context()
    # The SDK hides its parse errors and discards the document, so this is the only place where it can be checked.
    client._prepare_body = partial(_checked_body, client._prepare_body)
    return client


def _checked_body(parse: Callable[..., Any], call: str | None, data: bytes | None, is_json: bool, headers: dict) -> Any:
    """Let the SDK parse the body of a 2xx reply, unless that body is cut short or reports an error."""
    # A reply to HEAD has a length but no body. The SDK gives no name to the HEAD that asks for the API's version.
    if call not in ("getObjectMetadata", None) and len(data or b"") < int(headers.get("content-length", 0)):
        raise FailedAttempt("the reply was cut short")
    # A server that is slow to complete an upload sends white space first, to keep the connection open.
    if data := (data or b"").strip():
        try:
            document = ElementTree.fromstring(data)
        except ElementTree.ParseError:
            raise FailedAttempt("the reply was cut short, or is not XML") from None
        if document.tag.rpartition("}")[2] == "Error":
            code = document.findtext("{*}Code") or "an error"
            raise FailedAttempt(f"{code} inside a 200 reply", 404 if code.startswith("NoSuch") else 200, code)
        if call == "listObjects" and document.find("{*}IsTruncated") is None:
            raise FailedAttempt("the listing does not say whether it is complete")
    return parse(call, data, is_json, headers)
