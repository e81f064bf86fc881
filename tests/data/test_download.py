import hashlib

import pytest

import jaxmem
from jaxmem.data.download import RemoteFile, fetch

DATA = bytes(range(256)) * 10_000
SHA256 = hashlib.sha256(DATA).hexdigest()


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_broken_download_goes_on_and_is_then_kept(serve, fresh_cache, honours_range):
    asked = []

    def reply(request):
        asked.append(request.headers.get("Range"))
        if len(asked) == 1:
            return 200, {"Content-Length": len(DATA)}, DATA[:1_500_000]
        start = int(asked[-1].removeprefix("bytes=").removesuffix("-"))
        return (206, {}, DATA[start:]) if honours_range else (200, {}, DATA)

    source = RemoteFile(f"{serve(reply)}/set.json", SHA256)
    with pytest.raises(jaxmem.InputError, match=r"Get set\.json from http.* --data"):
        fetch(source)
    assert fetch(source).read_bytes() == fetch(source).read_bytes() == DATA
    assert len(asked) == 2 and asked[1] != "bytes=0-"


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((404, {}, b""), "HTTP 404"),
        ((200, {}, b"other"), "SHA-256"),
        ((200, {"Content-Type": "text/html"}, b"<p>Sign in"), "web page"),
    ],
)
def test_a_wrong_download_says_what_to_get_and_is_not_kept(serve, fresh_cache, reply, cause):
    with pytest.raises(jaxmem.InputError, match=f"{cause}.*Get set.json from"):
        fetch(RemoteFile(f"{serve(lambda _: reply)}/set.json", SHA256))
    assert not list(fresh_cache.rglob("set.*"))
