"""Checks that the report of 100,000 episodes stays responsive. A report of 1,000 is measured for comparison."""

import tempfile
import time
from pathlib import Path

from tests.support import browser, folders, runs

# For each action, the seconds within which the page still feels responsive.
LIMITS = {"open": 2.0, "filter": 0.3, "show a group": 0.3, "search all text": 10.0}


def measure(chromium, folder, steps):
    """Writes the report of a synthetic run, and returns the seconds that each action in it takes."""

    def timed(name, action, selector):
        started = time.monotonic()
        action()
        page.wait_for_selector(selector)
        seconds[name] = time.monotonic() - started

    folders.write(folder, steps, groups=25, words=150)
    started = time.monotonic()
    file = folder / "report.html"
    assert runs.rljob("report", folder, "--output", file).returncode == 0
    seconds = {"write": time.monotonic() - started}
    page, problems = browser.open_page(chromium, file)
    timed("open", page.reload, ".detail article")
    timed("filter", lambda: page.select_option("[name=order]", "oldest first"), "h3:has-text('task 1.0')")
    timed("show a group", lambda: page.locator(".list button").nth(7).click(), "h3:has-text('task 1.7')")
    timed("search all text", lambda: page.fill("[name=text]", "of task 3.24"), "h3:has-text('task 3.24')")
    assert not problems
    print(
        f"{200 * steps} episodes, {file.stat().st_size / 2**20:.1f} MiB:",
        {name: round(duration, 2) for name, duration in seconds.items()},
    )
    return seconds


def run():
    with tempfile.TemporaryDirectory() as scratch, browser.chromium() as chromium:
        _, large = (measure(chromium, Path(scratch, str(steps)), steps) for steps in (5, 500))
    return [{"name": f"report/{name}", "ratio": limit / large[name], "target": 1} for name, limit in LIMITS.items()]
