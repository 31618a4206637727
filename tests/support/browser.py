"""Opens reports in a real Chromium that has no network access."""

import contextlib
import subprocess

from playwright.sync_api import sync_playwright

from tests.support import needs

CHROMIUM = needs.ROOT / "tests/rig/chromium"


@contextlib.contextmanager
def chromium():
    if subprocess.run([CHROMIUM, "--version"], capture_output=True).returncode:
        needs.missing("this test needs chromium on PATH or in RLJOB_TEST_CHROMIUM, and the right to make a namespace")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, timeout=300_000)
        yield browser
        browser.close()


def open_page(browser, file, **options):
    """Opens an HTML file, and returns the page and a list of problems.

    The list collects the page's errors, console messages, dialogs and requests for any other URL as they occur.
    """

    def record_request(request):
        if request.url != file.as_uri() and not request.url.startswith("data:image/"):
            problems.append(request.url)

    page = browser.new_page(viewport={"width": 1280, "height": 900}, **options)
    problems = []
    page.set_default_timeout(120_000)
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("dialog", problems.append)
    page.on("request", record_request)
    page.goto(file.as_uri())
    page.wait_for_selector("#settings")
    return page, problems
