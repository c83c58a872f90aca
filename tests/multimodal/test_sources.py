import asyncio
import base64
import gzip
import math
import os
import shutil
import socket
import ssl
import subprocess
import sys

import pytest

from octavo import EngineArgs
from octavo.multimodal import fetching, hosts
from octavo.multimodal.errors import ImageError
from octavo.multimodal.sources import FetchTime, UrlReader
from tests.multimodal.web import fake_web, reply


def read(url, seconds=60, **settings):
    return UrlReader(EngineArgs("m", **settings)).read(url, FetchTime(seconds))


@pytest.fixture(autouse=True)
def no_name_leaves_the_process(monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, port, **_: look_up(host, port, flags=socket.AI_NUMERICHOST))


@pytest.fixture
def web(monkeypatch):
    with fake_web(monkeypatch) as web:
        web.pages["/a"] = reply(b"picture", Content_Length=7)
        yield web


def test_connects_to_the_address_that_it_checked_and_keeps_the_urls_escapes(web):
    web.pages["/%C3%A4%20b/../?c=%2F"] = reply(b"3\r\npic\r\n0\r\n\r\n", Transfer_Encoding="chunked")
    assert read(f"HTTP://Images.test:{web.port}/ä b/../?c=%2F#d") == b"pic"
    assert web.lookups == ["images.test"]
    assert web.requests[0][0] == f"images.test:{web.port}"


NOT_PUBLIC = """127.0.0.1 0.0.0.0 10.0.0.7 172.16.0.7 192.168.0.7 169.254.0.7 100.64.0.7 224.0.0.7 240.0.0.7 :: ::1
fe80::7%1 fc00::7 fec0::7 ff0e::7 ::ffff:127.0.0.1 ::ffff:10.0.0.7 ::10.0.0.7 64:ff9b::10.0.0.7 2002:a00:7:: 2001::7"""


def test_a_host_is_refused_if_any_of_its_addresses_is_not_public(monkeypatch):
    """This calls only the check, and connects to nothing."""

    def resolve(*addresses):
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (each, 0)) for each in addresses])
        return [address for _, address in hosts.AllowedHosts([]).resolve("images.test")]

    public = ["93.184.216.34", "::ffff:93.184.216.34", "64:ff9b::93.184.216.34", "2606:2800:220:1::7"]
    assert resolve(*public) == public
    for address in NOT_PUBLIC.split():
        with pytest.raises(ImageError, match="not public"):
            resolve(public[0], address)


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]", "127。0。0。1"]
)
def test_an_ip_address_in_a_url_is_checked_in_any_notation(host):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(ImageError, match="not public"):
            read(f"http://{host}:{server.getsockname()[1]}/a", 5)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_allowed_domains_may_be_private_and_shut_out_the_others(web):
    web.pages["/away"] = reply(status=302, Location=web.url("/a", "127.0.0.1"))
    assert read(web.url("/a", "inner.test."), allowed_media_domains=["Inner.test"]) == b"picture"
    for url in (web.url("/a"), web.url("/a", "sub.inner.test"), web.url("/away", "inner.test")):
        with pytest.raises(ImageError, match="does not name"):
            read(url, allowed_media_domains=["inner.test"])
    assert set(web.lookups) == {"inner.test"}
    assert read(web.url("/away", "127.0.0.1"), allowed_media_domains=["127.0.0.1"]) == b"picture"


def test_a_body_is_never_decompressed(web):
    packed = gzip.compress(bytes(10_000), mtime=0)
    web.pages["/b"] = reply(packed, Content_Encoding="gzip", Content_Security_Policy="a" * 20_000)
    assert read(web.url("/b"), max_image_bytes=100) == packed


def test_a_refused_connection_names_its_cause_and_no_python_object():
    with socket.socket() as closed, pytest.raises(ImageError, match=r"Errno|WinError") as refusal:
        closed.bind(("127.0.0.1", 0))
        read(f"https://127.0.0.1:{closed.getsockname()[1]}/a", allowed_media_domains=["127.0.0.1"])
    assert "0x" not in str(refusal.value)


def test_no_proxy_is_used(web, monkeypatch):
    monkeypatch.setenv("http_proxy", web.url("", "127.0.0.1"))
    monkeypatch.setenv("no_proxy", "")
    assert read(web.url("/a"), math.inf) == b"picture"
    assert [path for _, path in web.requests] == ["/a"]


def test_a_thread_that_runs_an_event_loop_can_fetch(web):
    async def as_in_a_notebook():
        return read(web.url("/a"))

    assert asyncio.run(as_in_a_notebook()) == b"picture"


def test_aiohttp_is_imported_only_for_a_fetch():
    code = "import sys, octavo.multimodal.sources; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("page", "words"),
    [
        (reply(status=302, Location="http://inner.test:PORT/a"), "not public"),
        (reply(status=302, Location="file:///a.png"), "no http or https"),
        (reply(status=302, Location="http://me:secret@images.test:PORT/a"), "user name"),
        (reply(status=302, Location="http://images.test:x/a"), "URL that is not valid"),
        (reply(status=307, Location="/b"), "more than 3 redirects"),
        (reply(status=404), "status 404"),
        (reply(Content_Length=101), "larger than 100 bytes"),
        (reply(b"x" * 101), "larger than 100 bytes"),
        (reply(b"x", Content_Length=9), "ended early"),
        (reply(b"1\r\nx\r\nzz\r\n", Transfer_Encoding="chunked"), "not valid HTTP"),
        (b"", "ended early"),
        (b"hello\r\n", "not valid HTTP"),
    ],
)
def test_bad_replies(web, page, words):
    web.pages["/b"] = page.replace(b"PORT", b"%d" % web.port)
    with pytest.raises(ImageError, match=words):
        read(web.url("/b"), max_image_bytes=100)
    assert {path for _, path in web.requests} == {"/b"}


def test_follows_as_many_redirects_as_allowed(web):
    web.pages["/b"] = reply(status=301, Location="a")
    assert read(web.url("/b"), max_image_redirects=1) == b"picture"
    with pytest.raises(ImageError, match="redirects"):
        read(web.url("/b"), max_image_redirects=0)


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
            reader.read(web.url(f"/{path}"), time_left)


def test_a_resolver_that_hangs_runs_out_of_time(web):
    web.on_lookup = web.closing.wait
    with pytest.raises(ImageError, match="in time"):
        read(web.url("/a"), 0.05)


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
            read(web.url("/a"))
        monkeypatch.setattr(fetching, "_TLS", ssl.create_default_context(cafile=certificate))
        assert read(web.url("/a")) == b"picture"
        with pytest.raises(ImageError, match="mismatch"):
            read(web.url("/a", "other.test"))
        assert web.requests == [(f"images.test:{web.port}", "/a")]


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
