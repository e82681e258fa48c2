"""Two openings of a URL have one identity only if their bytes are certain to be the same."""

import pickle

import pytest

from files import randn, write_safetensors
from gpuload.readers.locate import locate
from gpuload.storage.access import Access
from servers import serving

DIGEST, STAMP = {"ETag": '"{}"'}, {"ETag": '"5f3a-40000"'}  # the second is nginx's: a time and a size


@pytest.fixture(autouse=True)
def model(server):
    return write_safetensors(server.folder / "m.safetensors", {"a": randn(256, 256)})


def opened(url, **options):
    location = locate(url, None, Access(storage_options=options))
    return location.store.blob(location.name)


def identity(blob):
    return blob.store.identity(blob)


@pytest.mark.parametrize(
    ("validators", "query", "is_equal"),
    [
        (DIGEST, "X-Amz-Signature={}", True),
        (DIGEST, "token={}", True),
        (STAMP, "sv=1&se={0}&sig={0}", True),
        (STAMP, "id={}", False),
        ({"ETag": 'W/"{}"'}, "", False),
        ({"Last-Modified": "{}"}, "", False),
    ],
    ids=str,
)
def test_ranks_with_urls_of_their_own(validators, query, is_equal, server):
    server.validators = validators
    first, second = (opened(f"{server.url}/m.safetensors?{query.format(rank)}") for rank in range(2))
    assert (identity(first) == identity(second)) == is_equal
    assert identity(pickle.loads(pickle.dumps(first))) == identity(first)


def test_a_new_version_with_the_same_start(model, server):
    before = opened("s3://bucket/m.safetensors")
    assert identity(opened("s3://bucket/m.safetensors")) == identity(before)
    model.write_bytes(model.read_bytes()[:-4] + bytes(4))
    assert identity(opened("s3://bucket/m.safetensors")) != identity(before)


def test_buckets_of_one_name_on_two_servers(server):
    with serving(server.folder) as other:
        server.validators = other.validators = STAMP
        blobs = [opened("s3://bucket/m.safetensors", **each.s3_options) for each in (server, other)]
    assert identity(blobs[0]) != identity(blobs[1])
