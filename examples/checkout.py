"""Importing this makes the checkout's packages importable, installed or not."""

import sys
from pathlib import Path

PACKAGES = Path(__file__).resolve().parents[1] / "packages"

sys.path[:0] = [str(source) for source in PACKAGES.glob("*/src")]
