"""A headless Chromium, for the page's tests and benchmarks."""

import contextlib
import os
import shutil

from playwright.sync_api import sync_playwright

CHROMIUM = os.environ.get("ATTNBENCH_CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        yield browser
        browser.close()


@contextlib.contextmanager
def front_end(address):
    """The page of the ComfyUI at that address. It reaches no other."""
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1300, "height": 900}, permissions=["clipboard-read"])
        page.route(lambda url: url.startswith("http") and not url.startswith(address), lambda route: route.abort())
        page.goto(address)
        is_ready = "!!(window.app?.graph && window.LiteGraph?.registered_node_types.KSampler)"
        page.wait_for_function(is_ready, timeout=120_000)
        page.wait_for_timeout(3000)
        page.keyboard.press("Escape")  # the templates that greet a new user
        yield page
