"""A replay gives what the function would, and only what is sure to repeat is replayed."""

import gc
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attn_kernels_shared import recording, replay
from attn_kernels_shared.program import Address, Program
from attn_kernels_shared.testing import deterministic, subprocess_env


@pytest.fixture(autouse=True)
def soon_and_on_the_cpu(monkeypatch):
    monkeypatch.setattr(replay, "PATIENCE", 1)
    monkeypatch.setattr(replay, "interpreting", lambda: True)


def counted(function):
    """The function replayed, and a list that grows whenever it is run instead."""
    runs = []
    return replay.replayed(lambda *a, **k: (runs.append(1), function(*a, **k))[1]), runs


def combine(x, others, factor=2, *, rows=slice(None)):
    first, second = torch.stack([x, *others]).sum(0).split_with_sizes([1, 3], 1)
    total = x.new_zeros(x.shape)
    total += x.contiguous() * factor
    return total[rows], [first, None, second], factor


def test_a_replay_follows_its_tensors():
    op, runs = counted(combine)
    calls = [(torch.randn(5, 4), [torch.randn(5, 4)]) for _ in range(5)]
    results = [op(*args, rows=slice(1, 3)) for args in calls]
    assert len(runs) == 2
    torch.testing.assert_close(results, [combine(*args, rows=slice(1, 3)) for args in calls])


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: ((x[:3], [y[:3]]), {}),
        lambda x, y: ((x.T.contiguous().T, [y]), {}),
        lambda x, y: ((torch.randn(21)[1:].view(5, 4), [y]), {}),
        lambda x, y: ((x.double(), [y]), {}),
        lambda x, y: ((x.clone().requires_grad_(), [y]), {}),
        lambda x, y: ((x, [x]), {}),
        lambda x, y: ((x, [y], 2.0), {}),
        lambda x, y: ((x, [y], 3), {}),
        lambda x, y: ((x, [y], 2), {"rows": slice(2)}),
    ],
)
def test_another_layout_runs_the_function(change):
    (op, runs), (x, y) = counted(combine), torch.randn(2, 5, 4)
    args, kwargs = change(x, y)
    for _ in range(3):
        op(x, [y], 2)
        op(x, [y])
    torch.testing.assert_close(op(*args, **kwargs), combine(*args, **kwargs))
    assert len(runs) == 5


@pytest.mark.parametrize("setting", [torch.no_grad, lambda: torch.autocast("cpu"), deterministic])
def test_another_setting_runs_the_function(setting):
    (op, runs), x = counted(torch.neg), torch.ones(3)
    for _ in range(3):
        op(x)
    with setting():
        op(x)
    assert len(runs) == 3


OUTSIDE = torch.ones(6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x.sum().item(),
        lambda x: x if x.sum() <= 0 else -x,
        lambda x: x.new_zeros(len(x[x <= 0])),
        lambda x: x.new_zeros(len(torch.where(x <= 0)[0])),
        lambda x: x.new_zeros((x <= 0).sum()),
        lambda x: x[: (x <= 0).sum()],
        lambda x: torch.arange((x <= 0).sum()),
        lambda x: x + x.data_ptr() % 1024,
        lambda x: x + OUTSIDE,
        lambda x: (recording.abandon(), x)[1],
        lambda x: {"x": x},
        torch.no_grad()(torch.neg),
    ],
)
def test_what_might_not_repeat_is_never_replayed(function):
    op, runs = counted(function)
    for x in torch.randn(5, 8)[:, :6]:
        torch.testing.assert_close(op(x), function(x))
    assert len(runs) == 5


def test_nothing_is_recorded_where_calls_cannot_be_seen():
    op, x = replay.replayed(lambda x: x.add_(1)), torch.zeros(1)
    with torch._C.DisableTorchFunction():
        for _ in range(4):
            op(x)
    assert x.item() == 4


@pytest.mark.parametrize(("value", "runs"), [("0", 20), ("1", 9)])
def test_the_environment_can_turn_it_off(value, runs):
    program = (
        "import torch; from attn_kernels_shared.replay import replayed;"
        "op = replayed(lambda x: print('run')); [op(torch.ones(1)) for _ in range(20)]"
    )
    env = subprocess_env(ATTN_KERNELS_REPLAY=value, TRITON_INTERPRET="1")
    assert len(subprocess.check_output([sys.executable, "-c", program], env=env).split()) == runs


def test_gradients_go_through_a_step():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    op, runs = counted(lambda x: recording.step(Doubled.apply, -x))
    for _ in range(4):
        x = torch.ones(3, requires_grad=True)
        assert torch.autograd.grad(op(x).sum(), x)[0].tolist() == [-2] * 3
    assert len(runs) == 2


def test_a_recording_may_start_while_a_checkpoint_recomputes():
    op, runs = counted(lambda x: -recording.step(torch.sin, x * x))
    for x in torch.randn(4, 8, requires_grad=True):
        (grad,) = torch.autograd.grad(checkpoint(op, x, use_reentrant=False).sum(), x)
        torch.testing.assert_close(grad, -2 * x * (x * x).cos())
    assert len(runs) == 3  # PyTorch stops the first recomputation early, by raising


def test_scratch_is_freed_after_its_last_use():
    scratch, alive = [], []

    def function(x):
        recording.step(lambda y: scratch.append(weakref.ref(y)), x.new_empty(8))
        recording.step(lambda: alive.append(scratch[-1]() is not None))
        return x

    op, x = replay.replayed(function), torch.ones(3)
    for _ in range(4):
        op(x)
    argument = weakref.ref(x)
    del x
    gc.collect()
    assert alive == [False] * 4
    assert argument() is None


@pytest.mark.parametrize(
    "derive",
    [
        lambda x: x[1:, 2],
        lambda x: x.split_with_sizes([1, 3], 1)[1].unbind()[2],
        lambda x: x[2:].view(torch.int16)[:, 3:].detach(),
        lambda x: x[1].flatten()[1:],
        lambda x: x[2:2],
        lambda x: x[[2, 1]][1:],
        lambda x: x.transpose(0, 1).reshape(-1)[5:],
    ],
)
def test_a_launch_gets_the_address_of_its_view(derive):
    seen = []

    def function(x):
        view = derive(x)
        if recording.thread.recording:
            recording.thread.recording.add(seen.append, [Address(view)])
        return view

    op = replay.replayed(function)
    for first in range(0, 20, 4):
        view = op(torch.randn(40)[first : first + 20].view(5, 4))
    assert len(seen) == 3
    assert seen[-1] == view.data_ptr()


def test_only_what_is_needed_is_made():
    x, unused, used, calls = torch.ones(4), torch.ones(4), torch.ones(4), []
    program, view = Program([x]), x[1:]
    program.add(lambda: calls.append("unused"), [], {}, unused, has_effect=False)
    program.add(lambda y: calls.append("view"), [x], {}, view, has_effect=False)
    program.note_view(view, of=x)
    program.add(lambda: calls.append("used"), [], {}, used, has_effect=False)
    program.add(calls.append, [Address(view)], {}, None, has_effect=True)
    other = torch.ones(4)
    program.returning(used)(other)
    assert calls == ["used", other.data_ptr() + 4]


def test_an_error_is_raised_every_time():
    op = replay.replayed(lambda x: x.view(5))
    for _ in range(4):
        with pytest.raises(RuntimeError, match="invalid for input"):
            op(torch.ones(3))
    assert recording.thread.recording is None


def test_another_threads_calls_are_not_recorded():
    elsewhere = []

    def function(x):
        other = threading.Thread(target=recording.step, args=[elsewhere.append, 1])
        other.start()
        other.join()
        return -x

    op = replay.replayed(function)
    for _ in range(4):
        op(torch.ones(3))
    assert len(elsewhere) == 2


def test_ever_new_lengths_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(replay, "CAPACITY", 10)
    op = replay.replayed(torch.neg)
    for length in range(1, 50):
        op(torch.ones(length))
    assert 0 < len(replay.known) <= 10
