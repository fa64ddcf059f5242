"""Using the pages in a real browser. TRAINFLOW_SCREENSHOTS names a folder to keep pictures in."""

import os
from pathlib import Path

from playwright.sync_api import expect

from tests.airflow.deployment import PASSWORDS

# Airflow's own page can keep a browser busy for most of a minute, while the other tests share the cores.
_PATIENCE = 180_000


def signed_in(browser, address, path, user="admin", password=None, **options):
    """A new visitor, who asks for `path` and is sent to the login page first."""
    page = browser.new_page(base_url=address, locale="en-US", **{"viewport": {"width": 1400, "height": 900}, **options})
    page.set_default_timeout(_PATIENCE)
    expect.set_options(timeout=_PATIENCE)
    page.goto(path)
    page.fill("input[name=username]", user)
    page.fill("input[name=password]", password or PASSWORDS[user])
    page.click("button[type=submit]")
    page.wait_for_url(lambda url: "login" not in url and url.endswith(path))
    return page


def press(page, action, button=None, text=None):
    """Open an action's form, fill it in, and double-click its button."""
    form = page.locator("details", has=page.get_by_text(f"{action}…"))
    form.locator("summary").click()
    if text:
        form.get_by_role("textbox").fill(text)
    form.get_by_role("button", name=button or action, exact=True).dblclick()


def screenshot(page, name):
    if folder := os.environ.get("TRAINFLOW_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)
