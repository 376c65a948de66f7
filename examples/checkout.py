"""A script imports this first, to make the checkout's packages importable, installed or not."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ROOT / "packages"

sys.path[:0] = map(
    str, [*PACKAGES.glob("*/src"), *ROOT.glob("integrations/*/src"), ROOT / "shared/src"]
)
