"""Open a file in headless Chromium."""

import os
import subprocess
import tempfile

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars"
)


def chromium(page, *flags):
    """Return what Chromium prints for the page: with --dump-dom, the document as it stands."""
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = ["chromium", *_FLAGS.split(), *as_root, f"--user-data-dir={profile}", *flags]
        done = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout
