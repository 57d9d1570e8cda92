"""Each fault that the test server can inject, into each call that a Bucket makes."""

import os
from pathlib import Path

import pytest
from s3_server import (
    SECRET,
    cut_error_in_200,
    cut_reply,
    edited,
    empty_200,
    error,
    error_in_200,
    lost_reply,
    no_fault,
)

from mindtrain.errors import MindtrainError
from mindtrain.storage import connection, obs

SMALL, LARGE = os.urandom(900), os.urandom(2500)
EVERY_CALL = [lost_reply, error_in_200, cut_error_in_200, error(503, "SlowDown")]


@pytest.fixture
def client(bucket, monkeypatch):
    monkeypatch.setattr(obs, "PART_BYTES", 1000)
    Path("small").write_bytes(SMALL)
    Path("large").write_bytes(LARGE)
    return obs.Bucket(bucket.address, "train_url", 60)


def one_at_a_time(bucket, call, faults, after=0):
    """Yield with each fault in place, behind `after` good replies, and check that the loop's body met it."""
    for index, fault in enumerate(faults):
        bucket.faults[call] = [no_fault] * after + [fault]
        yield f"file-{index}"
        assert not bucket.faults[call]


@pytest.mark.parametrize("page", [0, 1])
def test_a_damaged_page_of_a_listing_is_asked_for_again(bucket, client, page):
    for name in "abcde":
        bucket.put(name, b"12")
    bucket.page_size, whole = 2, client.listing()
    incomplete = [edited(rb"<(%s)>.*?</\1>" % tag) for tag in (b"IsTruncated", b"Size", b"ETag", b"Key")]
    no_way_on = edited(rb"<(Contents|NextMarker)>.*?</\1>")
    faults = [*EVERY_CALL, cut_reply, empty_200, edited(rb"</Contents>.*"), *incomplete, no_way_on]
    for _ in one_at_a_time(bucket, "list", faults, after=page):
        assert client.listing() == whole and len(whole) == 5


@pytest.mark.parametrize(
    ("call", "file"), [("put", "small"), ("initiate", "large"), ("part", "large"), ("complete", "large")]
)
def test_an_upload_arrives_whole_and_its_parts_are_not_all_sent_again(bucket, client, call, file):
    for name in one_at_a_time(bucket, call, [*EVERY_CALL, cut_reply, empty_200]):
        client.upload(Path(file), name)
        assert bucket.get(name) == Path(file).read_bytes()
        assert sum(path.startswith(f"{name}?partNumber") for _, path in bucket.requests) <= 4


def test_the_look_up_after_a_lost_completion_is_retried_too(bucket, client):
    for name in one_at_a_time(bucket, "head", [lost_reply, empty_200, error(400, "ExpiredToken")]):
        bucket.faults["complete"] = [lost_reply]
        client.upload(Path("large"), name)
        assert bucket.get(name) == LARGE and bucket.requests.count(("POST", f"{name}?uploads")) == 1


@pytest.mark.parametrize("call", ["part", "complete"])
def test_a_dropped_upload_starts_again_and_an_older_object_is_not_taken_for_it(bucket, client, call):
    Path("older").write_bytes(LARGE[::-1])
    for name in one_at_a_time(bucket, call, [error(404, "NoSuchUpload"), error(200, "NoSuchUpload")]):
        faults, bucket.faults = bucket.faults, {}
        client.upload(Path("older"), name)
        bucket.faults = faults
        client.upload(Path("large"), name)
        assert bucket.get(name) == LARGE and not bucket.unfinished_uploads()


def test_a_failed_upload_is_aborted_or_else_its_parts_are_reported(bucket, client, caplog):
    for name in one_at_a_time(bucket, "abort", EVERY_CALL):
        bucket.faults["complete"] = [error(403, "AccessDenied")]
        with pytest.raises(MindtrainError, match=f"refused to write {name} .* 403 AccessDenied"):
            client.upload(Path("large"), name)
        assert not bucket.unfinished_uploads() and not bucket.names() and "Parts of" not in caplog.text
    bucket.faults = {call: [error(403, "AccessDenied")] * 2 for call in ("complete", "abort")}
    with pytest.raises(MindtrainError):
        client.upload(Path("large"), "last")
    assert "Parts of last may be left" in caplog.text


def test_a_copy_and_a_deletion_take_effect(bucket, client):
    def already_gone(forward):
        forward()
        return error(404, "NoSuchKey")(forward)

    bucket.put("source", SMALL)
    for name in one_at_a_time(bucket, "copy", [*EVERY_CALL, cut_reply, empty_200]):
        client.copy_small("source", name)
        assert bucket.get(name) == SMALL
    for name in one_at_a_time(bucket, "delete", [*EVERY_CALL, already_gone]):
        client.delete(name)
        assert name not in bucket.names()


@pytest.mark.parametrize("data", [SMALL, LARGE], ids=["whole", "ranges"])
def test_a_damaged_download_is_read_again(bucket, client, data):
    def range_ignored(forward):
        return forward()._replace(status=200, body=data)

    bucket.put("source", data)
    stored = client.listing()["source"]
    altered = edited(rb"^.+", lambda found: found[0][::-1]) if data is SMALL else range_ignored
    # The ranges are asked for in any order, so the fault comes as many times as there are ranges.
    for fault in [*EVERY_CALL, cut_reply, empty_200, altered]:
        bucket.faults["get"] = [fault] * (1 if data is SMALL else 3)
        client.download("source", stored, Path("copy"))
        assert Path("copy").read_bytes() == data and not bucket.faults["get"]


def test_an_etag_that_only_looks_like_an_md5_does_not_stop_a_download(bucket, client):
    def other_etag(forward):
        reply = forward()
        return reply._replace(headers=reply.headers | {"ETag": etag})

    bucket.put("source", SMALL)
    bucket.faults["get"], etag = [other_etag] * 3, f'"{"0" * 32}"'
    assert client.read_small("source", obs.Stored(len(SMALL), etag)) == SMALL


def test_two_versions_of_an_object_are_never_joined(bucket, client):
    def replace(forward):
        bucket.put("source", LARGE[::-1])
        return forward()

    bucket.put("source", LARGE)
    bucket.faults["get"] = [no_fault, replace]
    with pytest.raises(MindtrainError, match="source changed in .* while it was being read"):
        client.download("source", client.listing()["source"], Path("copy"))
    assert not list(Path().glob("*copy*"))


def test_a_fault_that_lasts_is_named_and_each_try_counts_as_progress(bucket, client, monkeypatch, caplog):
    notes = []
    monkeypatch.setattr(connection, "note_progress", lambda: notes.append(None))
    bucket.faults["complete"], client.patience = [error_in_200] * 1000, 0.1
    with pytest.raises(MindtrainError, match="cannot write file .* InternalError inside a 200 reply") as raised:
        client.upload(Path("large"), "file")
    assert not bucket.names() and SECRET not in f"{raised.value}{caplog.text}"
    assert len(notes) == len(bucket.requests) + 1000 - len(bucket.faults["complete"])
