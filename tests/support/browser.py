"""Debian's Chromium, driven by Playwright."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from support.programs import output_of
from support.waiting import eventually, require

expect.set_options(timeout=60_000)

MARKUP = "<script>document.title = 'taken'</script><img src=x onerror=alert(1)>"

_MADE_UP_STREAM = """
    const realFetch = fetch;
    window.fetch = async (path, options) => {
        if (path !== "v1/events") return realFetch(path, options);
        const body = new ReadableStream({ start: (stream) => (window.eventStream = stream) });
        return new Response(body.pipeThrough(new TextEncoderStream()));
    };
"""


@contextmanager
def chromium():
    require(shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def new_page(browser, **options):
    """A page with storage of its own. Its `errors` are what the console has complained of."""
    page = browser.new_page(**options)
    page.errors = []
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("dialog", lambda dialog: dialog.accept())
    return page


@contextmanager
def browsing(**options):
    """Yields a page in a browser of its own."""
    with chromium() as browser:
        yield new_page(browser, **options)


@pytest.fixture(scope="module", name="browser")
def browser_fixture():
    """A module imports this and `page_fixture`. Playwright's event loop must not outlive the module."""
    with chromium() as browser:
        yield browser


@pytest.fixture(name="page")
def page_fixture(browser):
    with new_page(browser) as page:
        yield page


def press(within, label):
    within.get_by_role("button", name=label, exact=True).click()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def open_group(page, cluster, group):
    page.goto(cluster.page_url)
    page.get_by_role("link", name=group.name, exact=True).click()


def snippets(form):
    """The text of a form's curl and Python equivalents."""
    expect(form.locator("details pre")).to_have_count(2)
    return form.locator("details pre").all_text_contents()


def paste(cluster, program, text, **more):
    """Types a snippet into bash or Python, which are told nothing but the token."""
    assert cluster.token not in text
    env = {name: value for name, value in os.environ.items() if not name.startswith("GPUMUSTER_")}
    return output_of(program, input=text, env=env | {"GPUMUSTER_TOKEN": cluster.token} | more)


def open_with_made_up_events(page, cluster):
    """The page's event stream stays open, and has only what `send_events` puts into it."""
    page.add_init_script(_MADE_UP_STREAM)
    with page.expect_response("**/v1/cluster"):
        page.goto(cluster.page_url)
    eventually(lambda: page.evaluate("'eventStream' in window"))


def send_events(page, **events):
    text = "".join(f"event: {name}\ndata: {json.dumps(data)}\n\n" for name, data in events.items())
    page.evaluate("text => eventStream.enqueue(text)", text)
