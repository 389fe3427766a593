"""Redraws a picture of the docs from real results. Needs Chromium on PATH.

python benchmarks/gate_pictures.py RUN_FOLDER docs/images/report.png --height 1150
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from paddle_trainers.bench.reports.results import read_results, write_results

BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


def browser_command(profile: Path) -> list[str] | None:
    """Starts a headless browser that makes no connection of its own; None if there is none."""
    for name in ("chromium", "chromium-browser", "google-chrome"):
        browser = shutil.which(name)
        if browser:
            break
    else:
        return None
    command = [browser, *BROWSER_FLAGS.split(), f"--user-data-dir={profile}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    return command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a run's folder, or the output folder of a bench command")
    parser.add_argument("picture", type=Path)
    parser.add_argument("--height", type=int, default=1150)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        page = write_results(Path(scratch), *read_results([args.results]))
        browser = browser_command(Path(scratch) / "profile")
        if browser is None:
            parser.error("Install Chromium first.")
        flags = [
            f"--screenshot={args.picture.absolute()}",
            f"--window-size=1180,{args.height}",
            "--hide-scrollbars",
        ]
        subprocess.run([*browser, *flags, page.as_uri()], check=True, capture_output=True)


if __name__ == "__main__":
    main()
