"""The service behind a real nginx."""

import contextlib
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect

from fcil_edge.service import limits
from fcil_edge.service.tls import self_signed_context
from nginx_support import free_address, nginx
from service_support import FORM, Client, camera_browser, form, photos, tab
from support import guide_blocks

(CAT,) = photos("cat", 1)


@contextlib.contextmanager
def proxied(client, folder, host="$http_host"):
    self_signed_context(folder, ["127.0.0.1"])
    block = guide_blocks("guides/service.md", "nginx").replace("http://127.0.0.1:8770", client.url)
    block = block.replace("server.pem", "service-cert.pem").replace("server.key", "service-key.pem")
    address = free_address()
    with nginx(folder, block.replace("$http_host", host), address):
        yield Client(f"https://{address}", client.token, folder / "service-cert.pem")


def test_the_guides_block_passes_large_uploads_and_keeps_them_off_the_disk(client, tmp_path):
    large = CAT + bytes(8 * 2**20)
    with proxied(client, tmp_path) as outside:
        for body, headers in (large, {}), (iter([large]), {}), (form([large]), FORM):
            assert outside.send("POST", "/cam/v1/learn?label=cat", body, headers).status == 200
        too_long = {"Content-Length": str(limits.UPLOAD_BYTES + 1)}
        assert outside.send("POST", "/cam/v1/predict", None, too_long).failure == (413, "too_large")
        path = "/cam/v1/predict?" + "classes=cat&" * 1000 + "top=1"
        assert outside.send("POST", path, CAT).json["label"] == "cat"
        (server,) = outside.send("GET", "/cam/openapi.json").json["servers"]
    assert urljoin("https://a/cam/openapi.json", server["url"]) == "https://a/cam/"
    assert "temporary file" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("host", ["$http_host", "$host"])
def test_the_page_works_under_a_path_and_on_another_port(client, tmp_path, host):
    code = client.post("page-link").json["link"].partition("#")[2]
    with (
        proxied(client, tmp_path, host) as outside,
        camera_browser(None) as browser,
        tab(browser, f"{outside.url}/cam/#{code}", ignore_https_errors=True) as page,
    ):
        expect(page.get_by_label("Teach a class")).to_be_visible()
