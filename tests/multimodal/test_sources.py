import base64
import os
import shutil
import socket
import ssl
import subprocess

import pytest

from octavo import EngineArgs
from octavo.multimodal import fetching
from octavo.multimodal.errors import ImageError
from octavo.multimodal.fetching import FetchTime
from octavo.multimodal.sources import UrlReader
from tests.multimodal.web import PUBLIC, fake_web, reply


def read(url, seconds=60, **settings):
    return UrlReader(EngineArgs("m", **settings)).read(url, FetchTime(seconds))


@pytest.fixture(autouse=True)
def no_other_way_out(monkeypatch):
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *arguments, **keywords: pytest.fail("The fake web was passed by."))


@pytest.fixture
def web(monkeypatch):
    with fake_web(monkeypatch) as web:
        web.pages["/a"] = reply(b"picture", Content_Length=7)
        yield web


def test_connects_to_the_address_that_it_checked(web):
    answers = iter([[PUBLIC], ["10.0.0.7"]])
    web.hosts["images.test"] = lambda: next(answers)
    web.pages["/%C3%A4%20b?c=%2F"] = reply(b"3\r\npic\r\n0\r\n\r\n", Transfer_Encoding="chunked")
    assert read("HTTP://Images.test:81/ä b?c=%2F#d") == b"pic"
    assert (web.lookups, web.connections) == (["images.test"], [(PUBLIC, 81)])
    assert web.requests[0][0] == "images.test:81"


NOT_PUBLIC = """127.0.0.1 0.0.0.0 10.0.0.7 172.16.0.7 192.168.0.7 169.254.0.7 100.64.0.7 224.0.0.7 240.0.0.7 :: ::1
fe80::7%1 fc00::7 fec0::7 ff0e::7 ::ffff:127.0.0.1 ::ffff:10.0.0.7 ::10.0.0.7 64:ff9b::10.0.0.7 2002:a00:7:: 2001::7"""


def test_refuses_addresses_that_are_not_public(web):
    for address in NOT_PUBLIC.split():
        web.hosts["inner.test"] = [PUBLIC, address]
        with pytest.raises(ImageError, match="not public"):
            read("http://inner.test/a")
    assert web.connections == []
    for address in (f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2606:2800:220:1::7"):
        web.hosts["outer.test"] = [address]
        assert read("http://outer.test/a") == b"picture"


def test_allowed_domains_may_be_private_and_shut_out_the_others(web):
    web.hosts["inner.test"] = ["10.0.0.7"]
    web.pages["/away"] = reply(status=302, Location="http://images.test/a")
    assert read("http://inner.test./a", allowed_media_domains=["Inner.test"]) == b"picture"
    for url in ("http://images.test/a", "http://sub.inner.test/a", "http://inner.test/away"):
        with pytest.raises(ImageError, match="does not name"):
            read(url, allowed_media_domains=["inner.test"])
    assert set(web.lookups) == {"inner.test"}


@pytest.mark.parametrize(
    ("page", "words"),
    [
        (reply(status=302, Location="http://inner.test/a"), "not public"),
        (reply(status=302, Location="file:///a.png"), "no http or https"),
        (reply(status=302, Location="http://me:secret@images.test/a"), "user name"),
        (reply(status=302, Location="http://images.test:x/a"), "URL that is not valid"),
        (reply(status=307, Location="/b"), "more than 3 redirects"),
        (reply(status=404), "status 404"),
        (reply(Content_Length=101), "larger than 100 bytes"),
        (reply(b"x" * 101), "larger than 100 bytes"),
        (reply(b"x", Content_Length=9), "closed the connection early"),
        (b"hello\r\n", "not valid HTTP"),
    ],
)
def test_bad_replies(web, page, words):
    web.hosts["inner.test"], web.pages["/b"] = ["10.0.0.7"], page
    with pytest.raises(ImageError, match=words):
        read("http://images.test/b", max_image_bytes=100)
    assert {address for address, _ in web.connections} == {PUBLIC}


def test_follows_as_many_redirects_as_allowed(web):
    web.pages["/b"] = reply(status=301, Location="a")
    assert read("http://images.test/b", max_image_redirects=1) == b"picture"
    with pytest.raises(ImageError, match="redirects"):
        read("http://images.test/b", max_image_redirects=0)


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nHeader: ", reply()])
def test_a_server_that_drips_runs_out_of_time(web, start):
    def drip(write):
        write(start)
        for _ in range(1000):
            web.closing.wait(0.01)
            write(b"x")

    web.pages["/slow"] = drip
    time_left, reader = FetchTime(0.2), UrlReader(EngineArgs("m"))
    # The second finds the prompt's time used up.
    for path in ("slow", "a"):
        with pytest.raises(ImageError, match="in time"):
            reader.read(f"http://images.test/{path}", time_left)


def test_a_resolver_that_hangs_runs_out_of_time(web):
    web.hosts["images.test"] = lambda: web.closing.wait(10) and []
    with pytest.raises(ImageError, match="in time"):
        read("http://images.test/a", 0.05)


@pytest.mark.skipif(shutil.which("openssl") is None, reason="openssl makes the certificate")
def test_https_checks_the_certificate_against_the_name(monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=images.test -addext subjectAltName=DNS:images.test"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with fake_web(monkeypatch, tls) as web:
        web.pages["/a"] = reply(b"picture", Content_Length=7)
        with pytest.raises(ImageError, match="CERTIFICATE_VERIFY_FAILED"):
            read("https://images.test/a")
        monkeypatch.setattr(fetching, "_tls_context", lambda: ssl.create_default_context(cafile=certificate))
        assert read("https://images.test/a") == b"picture"
        with pytest.raises(ImageError, match="mismatch"):
            read("https://other.test/a")
        assert web.requests == [("images.test", "/a")]


def test_data_urls():
    content = bytes(range(256))
    wrapped, bare = base64.encodebytes(content).decode(), base64.urlsafe_b64encode(content).decode().rstrip("=")
    for letters in (wrapped, bare, wrapped.replace("+", "%2B")):
        assert read(f"data:image/jpg;base64,{letters}") == content
    for url, words in (("data:;base64,b'AA'", "not valid base64"), ("data:,a", "wrong form"), ("a.png", "must start")):
        with pytest.raises(ImageError, match=words):
            read(url)


@pytest.mark.skipif(os.name == "nt", reason="needs links and pipes")
def test_files_only_under_the_allowed_folder(tmp_path):
    folder, sibling = tmp_path / "media", tmp_path / "media-other"
    for each in (folder, sibling):
        each.mkdir()
        (each / "a b.png").write_bytes(b"picture")
    (folder / "out").symlink_to(sibling)
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    url, allowed = folder.as_uri(), {"allowed_local_media_path": folder}
    assert read(f"{url}/a%20b.png", **allowed) == b"picture"
    for path in ("-other/a b.png", "/../media-other/a b.png", "/%2e%2e/none", "/out/a b.png", "/loop/../out/a b.png"):
        with pytest.raises(ImageError, match="not under"):
            read(url + path, **allowed)
    for path, settings, words in (
        ("a b.png", {}, "is a local file"),
        ("a b.png", {**allowed, "max_image_bytes": 6}, "larger than"),
        ("pipe", allowed, "names no file"),
        ("a%00", allowed, "not under|names no file"),
    ):
        with pytest.raises(ImageError, match=words):
            read(f"{url}/{path}", **settings)
