"""Keys that expire, and the file that renews them."""

from pathlib import Path

import pytest
from s3_server import SECRET

from mindtrain.errors import InputError, MindtrainError
from mindtrain.storage import credentials, obs
from mindtrain.storage.credentials import Credentials, first_credentials, read_credentials

LINES = f"OBS_ACCESS_KEY_ID=AK\nOBS_SECRET_ACCESS_KEY={SECRET}\nOBS_SECURITY_TOKEN=a+b/$c==\n"
FIELDS = f'{{"access": "AK", "secret": "{SECRET}", "securitytoken": "a+b/$c=="}}'
IAM = f'{{\n"credential": {FIELDS}\n}}\n'


@pytest.fixture
def keys(bucket, monkeypatch):
    monkeypatch.setenv("OBS_CREDENTIALS_FILE", "keys")
    Path("keys").write_text(bucket.rotate_keys())
    return Path("keys")


@pytest.mark.parametrize(
    "data",
    [
        LINES.replace("\n", "\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        f"# 密钥\nOBS_ACCESS_KEY_ID=older\n{LINES}".encode("gbk"),
        "".join("export {} = '{}' # new\n".format(*line.split("=", 1)) for line in LINES.split()).encode(),
        IAM.encode("utf-8-sig"),
        IAM.encode("utf-16"),
        FIELDS.encode(),
    ],
    ids=["notepad", "powershell", "appended", "shell", "iam", "iam-powershell", "iam-fields"],
)
def test_the_file_is_read_as_people_save_it(data):
    Path("keys").write_bytes(data)
    assert read_credentials(Path("keys")) == Credentials("AK", SECRET, "a+b/$c==")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"User Name,Access Key Id,Secret Access Key\nme,AK,{SECRET}\n", "holds no keys"),
        (LINES.replace("OBS_SECRET_ACCESS_KEY", "SK"), "no value for 'OBS_SECRET_ACCESS_KEY'"),
        (IAM[:-8], "not valid JSON at line 2"),
        (f'{{"error": {{"message": "{SECRET}"}}}}', "no value for 'access' or 'secret'"),
        (IAM.replace("a+b", rf"{SECRET}\n"), "'securitytoken' in the file .* has a line break"),
        (None, "cannot read the file .* No such file"),
    ],
    ids=["csv", "misnamed", "cut", "iam-error", "wrapped", "keys-for-a-path"],
)
def test_an_unusable_file_is_explained_without_its_values(bucket, monkeypatch, caplog, text, message):
    monkeypatch.setenv("OBS_CREDENTIALS_FILE", "keys" if text else SECRET)
    Path("keys").write_text(text or "")
    with pytest.raises(InputError, match=f"^data_url: .*{message}") as raised:
        obs.Bucket(bucket.address, "data_url", 0)
    assert SECRET not in f"{raised.value}{caplog.text}"


def test_a_file_that_is_in_mid_rewrite_at_the_start_is_waited_for(keys, monkeypatch):
    keys.write_text("")
    monkeypatch.setattr(credentials.time, "sleep", lambda _: keys.write_text(LINES))
    assert first_credentials(60).access_key == "AK"


def test_a_request_waits_for_a_rotator_that_is_late_and_writes_slowly(bucket, keys, monkeypatch, caplog):
    bucket.put("a", b"1")
    client, old = obs.Bucket(bucket.address, "data_url", 60), keys.read_text()
    bucket.rotate_keys()
    new = f"OBS_ACCESS_KEY_ID={bucket.key}\nOBS_SECRET_ACCESS_KEY={bucket.secret}\nOBS_SECURITY_TOKEN={bucket.token}"
    states = [old, "", new[:30], new[:60], new[:-5], new]
    monkeypatch.setattr(client.closed, "wait", lambda _: keys.write_text(states.pop(0)))
    assert client.listing().keys() == {"a"} and not states
    assert "put new ones in" in caplog.text and SECRET not in caplog.text


def test_a_file_that_is_never_renewed_is_named(bucket, keys, monkeypatch):
    client = obs.Bucket(bucket.address, "data_url", 60)
    bucket.rotate_keys()
    keys.write_text("{")
    monkeypatch.setattr("mindtrain.storage.connection.time", Clock())
    with pytest.raises(MindtrainError, match="ExpiredToken.* put new ones in .*OBS_CREDENTIALS_FILE.* not valid JSON"):
        client.listing()


class Clock:
    """Ten seconds pass whenever it is read."""

    now = 0

    def monotonic(self):
        self.now += 10
        return self.now


def test_without_a_file_expired_keys_are_named_at_once(bucket, monkeypatch):
    bucket.rotate_keys()
    with pytest.raises(InputError, match="keys have expired. Start again .* OBS_CREDENTIALS_FILE"):
        obs.Bucket(bucket.address, "data_url", 60).listing()
    monkeypatch.setenv("OBS_ACCESS_KEY_ID", "forgotten")
    monkeypatch.setenv("OBS_SECURITY_TOKEN", "token")
    with pytest.raises(InputError, match="403 InvalidAccessKeyId. The temporary keys may have expired"):
        obs.Bucket(bucket.address, "data_url", 60).listing()
