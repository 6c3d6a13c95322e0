"""Chromium, for the tests of pages."""

import contextlib
import os
import shutil

from selenium import webdriver


@contextlib.contextmanager
def chromium(profile):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert program and driver, "install chromium and its driver (Debian: chromium-driver)"
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync disable-dev-shm-usage window-size=1200,800"
    for flag in flags.split() + (["no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(f"--{flag}")
    options.add_argument(f"--user-data-dir={profile}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started
