"""Train a small language model with any causal method, or Mosaic on the sphere."""

import runpy

from checkout import PACKAGES
from methods import METHODS

from attn_kernels_shared.demo.command import make_parser, run_demo

if __name__ == "__main__":
    parser = make_parser([*METHODS, "mosaic"])
    args = parser.parse_args()
    if args.method != "mosaic":
        run_demo(METHODS, args)
    elif args.text or args.encoding or args.compare:
        parser.error("mosaic learns a map, so it takes only --steps and --plot")
    else:
        runpy.run_path(str(PACKAGES / "mosaic/examples/sphere.py"))["run"](args.steps, args.plot)
