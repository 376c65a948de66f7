"""Time DeltaFormer against dense causal attention and flash-linear-attention (fla), in bf16."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from deltaformer_kernels import (
    DeltaFormerCache,
    deltaformer_attn,
    deltaformer_decode,
    maths,
    reference,
)
from deltaformer_kernels._shared.dev import bench
from deltaformer_kernels._shared.dev.dense import dense_attention, sdpa
from deltaformer_kernels._shared.dev.testing import capture, output_and_gradients
from deltaformer_kernels._shared.figures import Row
from deltaformer_kernels._shared.scoring import Scoring
from deltaformer_kernels.testing import make_inputs

HEADS, DECODED_LAYERS = 16, 8
USUAL_SHAPES = [(8, 2048, 64), (2, 8192, 64), (8, 2048, 128), (2, 8192, 128)]
OTHER_SHAPES = [(2, 8192, 96), (2, 8192, 256), (1, 65536, 128)]

make = partial(make_inputs, dtype=torch.bfloat16, device="cuda")


def load_fla() -> Callable[..., Tensor] | None:
    """fla's op if it is installed, with SDPA in the place of a missing flash-attn."""
    if find_spec("fla") is None:
        return None
    from fla.ops.deltaformer import parallel

    parallel.flash_attn_func = parallel.flash_attn_func or sdpa
    return parallel.deltaformer_attn


def expected(inputs: list[Tensor], grad_out: Tensor) -> list[Tensor]:
    """The output and gradients of the first head, from the chunked reference in fp32."""
    q, k, v, beta, grad_out = (x[:, :, :1].float() for x in (*inputs, grad_out))
    scale = q.shape[-1] ** -0.5
    scoring = Scoring.of(maths, scale, q.shape[2])
    out, *saved = reference.forward(q, k, v, beta, None, None, scoring, True, True)
    return [out, *reference.backward(grad_out, q, k, beta, *saved, None, None, scoring)]


def checked(
    name: str,
    op: Callable[..., Tensor],
    inputs: list[Tensor],
    grad_out: Tensor,
    wanted: list[Tensor],
) -> None:
    results = output_and_gradients(op, inputs, grad_out)
    bench.check(
        name, [x[:, :, :1].reshape(y.shape) for x, y in zip(results, wanted, strict=True)], wanted
    )


def flops(batch: int, tokens: int, dim: int, heads: int = HEADS) -> float:
    """Causal attention's two forward and five backward products, for every implementation."""
    return 7 * batch * heads * tokens**2 * dim


def training() -> Iterator[Row]:
    fla = load_fla()
    shapes = [(*shape, HEADS) for shape in USUAL_SHAPES + OTHER_SHAPES]
    for batch, tokens, dim, heads in [*shapes, (1, 8192, 128, 4)]:
        inputs, grad_out = make(batch, tokens, heads, dim)
        case = f"B={batch}, T={tokens}, D={dim}" + ("" if heads == HEADS else f", {heads} heads")
        wanted = expected(inputs, grad_out)
        without_beta = expected([*inputs[:3], torch.zeros_like(inputs[3])], grad_out)[:4]
        peers = [
            ("ours", deltaformer_attn, inputs, wanted),
            ("dense", dense_attention, inputs[:3], without_beta),
        ]
        if fla and (batch, tokens, dim) in USUAL_SHAPES:
            peers.append(("fla", fla, inputs, wanted))
        for name, op, arguments, results in peers:
            checked(name, op, arguments, grad_out, results)
            figures = bench.measure_training(
                op, arguments, grad_out, flops(batch, tokens, dim, heads), replayed=op is not fla
            )
            yield {"case": case, "implementation": name, **figures}


def padding() -> Iterator[Row]:
    """The same sequences as a plain batch, packed in one row, and under a mask that keeps all."""
    for batch, tokens, dim in USUAL_SHAPES:
        inputs, grad_out = make(batch, tokens, HEADS, dim)
        wanted = expected(inputs, grad_out)
        forms = {
            "plain": (batch, {}),
            "cu_seqlens": (1, {"cu_seqlens": torch.arange(batch + 1).int().cuda() * tokens}),
            "attention_mask": (batch, {"attention_mask": torch.ones(batch, tokens).cuda()}),
        }
        row: Row = {"case": f"B={batch}, T={tokens}, D={dim}"}
        for name, (rows, options) in forms.items():
            *arguments, grad = (x.view(rows, -1, *x.shape[2:]) for x in (*inputs, grad_out))
            op = partial(deltaformer_attn, **options)
            checked(name, op, arguments, grad, wanted)
            figures = bench.measure_training(op, arguments, grad, flops(batch, tokens, dim))
            row[f"{name} ms"] = figures["forward + backward ms"]
        yield row


def decoding_step(batch: int, tokens: int, dim: int) -> Callable[[], None]:
    """A step that appends a sequence's last token, on a cache of its own."""
    inputs, _ = make(batch, tokens, HEADS, dim)
    cache, last, outs = DeltaFormerCache(tokens), [x[:, -1:].clone() for x in inputs], []
    deltaformer_decode(*(x[:, :-1] for x in inputs), cache=cache)

    def step() -> None:
        cache.layers[0].lengths.fill_(tokens - 1)
        outs.append(deltaformer_decode(*last, cache=cache))

    step()
    bench.check("decode", outs, [deltaformer_attn(*inputs)[:, -1:]])
    return step


def decoding() -> Iterator[Row]:
    source = torch.randn(2**28, device="cuda")
    copy_rate = 2 * source.nbytes / bench.median_ms(source.clone) / 1e6
    for batch, tokens, dim in [(1, 8192, 128), (1, 65536, 128), (32, 8192, 64), (32, 8192, 128)]:
        steps = [decoding_step(batch, tokens, dim) for _ in range(DECODED_LAYERS)]
        ms = bench.median_ms(capture(steps[0]).replay)
        (among_layers,) = bench.replayed_us(lambda i, steps=steps: steps[i](), count=len(steps))
        rate = 2 * batch * tokens * HEADS * dim * 2 / ms / 1e6  # k and u, two bytes each
        yield {
            "case": f"B={batch}, T={tokens}, D={dim}",
            "step µs": ms * 1e3,
            "GB/s": rate,
            "% of a copy's rate": 100 * rate / copy_rate,
            f"µs each, in {DECODED_LAYERS} layers": among_layers,
        }


if __name__ == "__main__":
    suites = {"training": training, "padding": padding, "decoding": decoding}
    bench.main(__file__, suites, ("training", "forward + backward ms"), ["triton", "fla-core"])
