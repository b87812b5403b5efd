"""Opens a page in Chromium at a desktop's width and at a phone's, and prints the document that it ends on.

The arguments are a name for the pictures, the URL, and then steps: `search=TEXT` or `click=TEXT`.
"""

import os
import shutil
import sys

from playwright.sync_api import sync_playwright

name, url, *steps = sys.argv[1:]
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    texts = []
    for width in (1100, 375):
        page = browser.new_page(viewport={"width": width, "height": 700})
        page.set_default_timeout(120_000)
        page.goto(url)
        for action, text in (step.split("=", 1) for step in steps):
            with page.expect_navigation():
                if action == "search":
                    page.get_by_role("searchbox").fill(text)
                    page.get_by_role("button", name="Search").click()
                else:
                    page.get_by_role("link", name=text).first.click()
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)
        drawn = page.evaluate("document.documentElement.scrollWidth")
        assert drawn <= width, f"{page.url} needs {drawn} pixels of {width}"
        texts.append((page.url, page.content()))
    assert texts[0][0] == texts[1][0], "the steps lead to the same page at both widths"
    print(texts[1][1])
