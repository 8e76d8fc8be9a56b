import gc
import os
import shutil

import pytest

gc.set_threshold(100_000)  # as the command line does
# Unoptimised code compiles several times faster, and the tests' arrays are tiny.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Shared by the tests and the commands that they start, and apart from the user's own."""
    import jax

    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    for name, value in [
        ("jax_compilation_cache_dir", folder),
        ("jax_compilation_cache_max_size", 2**32),  # a limit makes JAX lock the cache
        ("jax_persistent_cache_min_compile_time_secs", 0.1),
    ]:
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its status, standard output and standard error."""
    from heedful.cli import main

    def run(*arguments):
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not on the PATH.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:  # whose defaults turn background networking off
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a report. The test fails if it logs an error, opens a dialog or asks for anything."""
    page, troubles = browser.new_page(), []
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("pageerror", troubles.append)
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))

    def open_(path):
        url = path.resolve().as_uri()
        page.on("request", lambda r: r.url == url or r.url[:5] == "data:" or troubles.append(r.url))
        page.goto(url)
        if page.locator("#replay").count():
            page.wait_for_selector("#replay[data-ready]")
        return page

    yield open_
    page.close()
    assert not troubles
