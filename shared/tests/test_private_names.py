"""The two functions that use a private name of PyTorch, which a new release may take away."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import attn_kernels_shared
from attn_kernels_shared.checks import check_values
from attn_kernels_shared.layers import is_plain_linear


def test_there_are_no_others():
    source = "".join(
        p.read_text("utf-8") for p in Path(attn_kernels_shared.__file__).parent.rglob("*.py")
    )
    found = set(re.findall(r"\b(?:torch|triton|tilelang)[\w.]*\._[a-zA-Z][\w.]*", source))
    assert found == {"torch._assert_async"}


def test_a_compiled_check_asserts():
    check = torch.compile(lambda x: check_values(x > 0, "too small", x), backend="aot_eager")
    check(torch.ones(2))
    with pytest.raises(RuntimeError, match="too small"):
        check(torch.zeros(2))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind):
    linear = nn.Linear(2, 2, bias=False)
    for owner, name in ((linear, f"{kind}_hook"), (nn.modules.module, f"module_{kind}_hook")):
        assert is_plain_linear(linear)
        with getattr(owner, f"register_{name}")(print):
            assert not is_plain_linear(linear)
