"""The real server, and a headless Chromium on it."""

import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.launching import ROOT, free_port

TIMEOUT_MS = 90_000
expect.set_options(timeout=TIMEOUT_MS)


class Server:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.address = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        command = [sys.executable, ROOT / "scripts/serve_webui.py", "--port", str(self.port)]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, text=True)
        self.printed_address = self.process.stdout.readline().split()[3]
        address, self.token = self.printed_address.split("/?token=")
        assert address == self.address

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Page:
    def __init__(self, page):
        self.page = page

    @contextmanager
    def throttled(self):
        """As on a machine whose cores are busy with training. Chromium spins a core for it, so keep it short."""
        session = self.page.context.new_cdp_session(self.page)
        session.send("Emulation.setCPUThrottlingRate", {"rate": 2})
        yield
        session.send("Emulation.setCPUThrottlingRate", {"rate": 1})

    def upload(self, label, path):
        with self.page.expect_file_chooser() as chooser:
            self.page.get_by_role("button", name=label).click()
        chooser.value.set_files(path)

    def __getitem__(self, name):
        return self.page.locator(f"#{name}")

    def field(self, name):
        return self[name].locator("input, textarea").first

    def tab(self, title):
        self.page.get_by_role("tab", name=title, exact=True).click()

    def section(self, title):
        return self.page.locator("button.label-wrap:visible").filter(has=self.page.get_by_text(title, exact=True))

    def choose(self, name, option):
        self.field(name).click()
        self.page.get_by_role("option", name=option, exact=True).click()

    def fill(self, kind, **texts):
        for name, text in texts.items():
            self.field(f"{kind}-{name}").fill(text)
