"""The page in headless Chromium, against a real server."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from streamidx.server import create_app
from tests.server.conftest import HOSTILE_COLUMN, HOSTILE_ID, HOSTILE_TEXT, HOSTILE_VALUE, run_server

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")
# In milliseconds. The first request may have to compile kernels.
TIMEOUT = 600_000


@pytest.fixture(scope="module")
def url(index_path):
    with run_server(create_app(index_path)) as url:
        yield url


@pytest.fixture(scope="module")
def shared_page():
    expect.set_options(timeout=TIMEOUT)
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page()
        page.set_default_timeout(TIMEOUT)
        yield page


@pytest.fixture
def page(shared_page):
    yield shared_page
    assert shared_page.page_errors() == []
    assert all(request.url.startswith("http://127.0.0.1:") for request in shared_page.requests())


def submit_query(page, query):
    page.locator("#query").fill(query)
    page.keyboard.press("Enter")


def test_search_paging_facets_and_history(page, url):
    page.goto(url)
    expect(page.locator("h1")).to_have_text("26 documents")
    page.keyboard.type('"page fault"\n')
    expect(page.locator("#status")).to_contain_text("25 results in")
    expect(page.locator("mark")).to_have_text(["page fault"] * 10)
    page.get_by_text("Next").press("Enter")
    expect(page.locator(".hits a").first).to_have_text("d10")
    page.locator(".facet a", has_text="odd").click()
    expect(page.locator("#status")).to_contain_text("12 results")
    page.locator("#scoring").select_option("bm25")
    page.reload()
    expect(page.locator("#status")).to_contain_text("12 results")
    expect(page.locator("#scoring")).to_have_value("bm25")
    page.go_back()
    page.go_back()
    expect(page.locator("nav")).to_contain_text("Page 2 of 3")
    page.keyboard.press("Tab")
    page.locator("main").press("/")
    expect(page.locator("#query")).to_be_focused()


def test_markup_stays_text_and_fits_a_phone(page, url):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(url)
    submit_query(page, "payload <u>")
    expect(page.locator(".hits p")).to_have_text(f"{HOSTILE_TEXT} mutex")
    expect(page.locator("mark")).to_have_text("payload")
    expect(page.locator("aside h2")).to_have_text(HOSTILE_COLUMN)
    page.locator(".facet a", has_text=HOSTILE_VALUE).click()
    expect(page.locator(".chips")).to_contain_text(HOSTILE_VALUE)
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 320
    page.locator(".hits a").click()
    expect(page.locator("h1")).to_have_text(HOSTILE_ID)
    expect(page.locator(".text")).to_contain_text(HOSTILE_TEXT)
    expect(page.locator("aside")).to_contain_text("injected")
    expect(page.locator(".hits li")).to_have_count(5)
    expect(page.locator("main :is(script, img, svg, b, i, u)")).to_have_count(0)
    assert page.evaluate("() => [window.injected, document.documentElement.scrollWidth]") == [None, 320]
    for scheme, background in ("dark", "rgb(20, 23, 28)"), ("light", "rgb(255, 255, 255)"):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", background)


def test_empty_results_and_errors_say_what_to_do(page, url):
    page.goto(f"{url}/?q=kernal")
    expect(page.locator("main")).to_contain_text("Check the spelling")
    page.get_by_role("link", name="kernel").click()
    expect(page.locator("#status")).to_contain_text("25 results")
    submit_query(page, "(<u>kernel AND page")
    expect(page.get_by_role("alert")).to_contain_text("(<u>kernel")


def test_the_page_asks_for_the_token(page, index_path):
    with run_server(create_app(index_path, "0123456789abcdef")) as url:
        page.goto(f"{url}/?q=payload")
        for token, expected in ("incorrect", "The token is incorrect"), ("0123456789abcdef", "1 result"):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator("body")).to_contain_text(expected)
