"""Debian's Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from support.waiting import require

expect.set_options(timeout=60_000)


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


def press(within, label):
    within.get_by_role("button", name=label, exact=True).click()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def open_group(page, cluster, group):
    page.goto(cluster.page_url)
    page.get_by_role("link", name=group.name, exact=True).click()
