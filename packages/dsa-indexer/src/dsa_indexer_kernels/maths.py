"""The indexer's activation and its slope. Edit them here, and every path follows.

    score[t,s] = Σ_h weights[t,h]·activation(scale·q[t,h]·k[s])

Each function is written once. PyTorch runs it for the reference, and the kernels compile the same
source. So use only arithmetic, comparisons, `ops.relu`, `ops.abs` and `ops.where`.

The kernels apply positive scales after the activation, and get the weights' gradient from q's. Both
need activation(x) = x·slope(x), with one slope for each sign. So a leaky ReLU works, but
GELU does not.
"""

from typing import Any


def activation(x: "Any", ops: "Any") -> Any:
    return ops.relu(x)


def times_slope(grad: "Any", x: "Any", ops: "Any") -> Any:
    """`grad` times the derivative of `activation` at x."""
    return ops.where(x <= 0, 0.0, grad)
