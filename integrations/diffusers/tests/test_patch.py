"""A patched model against the stock one, with and without the mask that it should be applying."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from attn_kernels_diffusers import patch, unpatch
from attn_kernels_diffusers.orders import joint_order, video_order
from mosaic_kernels import grid_order


def results(model, inputs):
    out = model(**inputs).sample
    grads = torch.autograd.grad(out.square().mean(), list(model.parameters()), allow_unused=True)
    return [out, *(x for x in grads if x is not None)]


@pytest.mark.parametrize("fused", [False, True])
def test_keeping_everything_gives_the_stock_outputs_and_gradients(model, make_inputs, fused):
    if fused:
        model.fuse_qkv_projections()
    inputs = make_inputs()
    expected = results(model, inputs)
    assert_close(results(patch(model, keep=1), inputs), expected)


def test_it_is_the_stock_model_under_the_mask_of_the_best_tiles(
    kind, model, make_inputs, monkeypatch
):
    inputs, stock, sdpa = make_inputs(), copy.deepcopy(model), F.scaled_dot_product_attention
    if kind == "wan":
        order, grid = grid_order((3, 6, 17), 64), 5
    else:
        order, grid = torch.cat([7 + grid_order((18, 17), 64), torch.arange(7)]), 4
    block = order.argsort() // 64
    members = F.one_hot(block).T.float()
    pooling = (members / members.sum(1, keepdim=True))[:grid]

    def masked(query, key, value, **options):
        if query.shape[2] == key.shape[2]:
            scores = pooling @ query @ (pooling @ key).mT
            chosen = F.pad(scores >= scores.topk(2).values[..., -1:], (0, 5 - grid) * 2, value=True)
            options["attn_mask"] = chosen[:, :, block][..., block]
        return sdpa(query, key, value, **options)

    dense, found = results(model, inputs), results(patch(model, keep=0.4, summarize=False), inputs)
    monkeypatch.setattr(F, "scaled_dot_product_attention", masked)
    assert_close(found, results(stock, inputs))
    assert (found[0] - dense[0]).abs().max() > 1e-3


def test_fp8_is_close_and_has_no_backward(model, make_inputs):
    inputs = make_inputs()
    usual, rounded = (patch(model, 0.5, fp8=fp8)(**inputs).sample for fp8 in (False, True))
    assert 0 < (rounded - usual).norm() / usual.norm() < 0.05
    with pytest.raises(NotImplementedError, match="fp8=True is for inference"):
        rounded.sum().backward()


def test_unpatch_restores_the_model_and_no_weight_changes(model, make_inputs):
    inputs, processors, names = make_inputs(), model.attn_processors, list(model.state_dict())
    expected = model(**inputs).sample
    patch(patch(model, 0.25), 0.5, dense_above=0.9)
    assert list(model.state_dict()) == names
    assert unpatch(unpatch(model)).attn_processors == processors
    assert torch.equal(model(**inputs).sample, expected)


def test_a_copy_is_patched_and_unpatched_alone(model, make_inputs):
    inputs = make_inputs()
    dense, sparse = model(**inputs).sample, patch(model, 0.25)(**inputs).sample
    other = copy.deepcopy(model)
    assert torch.equal(other(**inputs).sample, sparse)
    assert torch.equal(unpatch(other)(**inputs).sample, dense)
    assert torch.equal(model(**inputs).sample, sparse)


def test_the_first_steps_and_layers_stay_dense(model, make_inputs):
    early, late = make_inputs(noise=0.9), make_inputs(noise=0.7)
    dense = [model(**x).sample for x in (early, late)]
    sparse = patch(model, 0.25)(**late).sample
    patch(model, 0.25, dense_above=0.8)
    assert torch.equal(model(**early).sample, dense[0])
    assert torch.equal(model(**late).sample, sparse)
    assert torch.equal(patch(model, 0.25, dense_layers=2)(**late).sample, dense[1])
    half = patch(model, 0.25, dense_layers=1)(**late).sample
    assert not torch.equal(half, dense[1])
    assert not torch.equal(half, sparse)


def test_each_of_several_images_gets_its_own_tiles(ids):
    both = torch.cat([torch.zeros(5, 3), ids(0, 16, 8), ids(1, 8, 24) + 3])
    first, second = grid_order((16, 8), 64), grid_order((8, 24), 64)
    assert torch.equal(
        joint_order(both, 5, 64), torch.cat([5 + first, 133 + second, torch.arange(5)])
    )
    with pytest.raises(ValueError, match=r"img_ids must list whole images .* \[23, 24\]"):
        joint_order(both[:-1], 5, 64)
    torch.library.opcheck(joint_order, (both, 5, 64))
    torch.library.opcheck(video_order, (both, [2, 3, 4], 64))


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"keep": 0}, ValueError),
        ({"keep": 12.5}, ValueError),
        ({"keep": "0.5"}, TypeError),
        ({"block_size": 48}, ValueError),
        ({"dense_layers": 3}, ValueError),
        ({"dense_layers": 0.5}, TypeError),
        ({"dense_above": 900}, ValueError),
    ],
)
def test_a_wrong_setting_changes_nothing(model, settings, error):
    processors = patch(model).attn_processors
    with pytest.raises(error, match=f"{next(iter(settings))} must be"):
        patch(model, **settings)
    assert model.attn_processors == processors


def test_other_models_are_refused_by_name():
    with pytest.raises(TypeError, match=r"or a FluxTransformer2DModel, got Linear$"):
        patch(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="Pass the pipeline's `transformer`"):
        patch(SimpleNamespace(transformer=None))


def test_what_would_be_ignored_is_refused(kind, model, make_inputs):
    class Custom(type(next(iter(model.attn_processors.values())))): ...

    inputs = make_inputs()
    if kind == "flux":
        with pytest.raises(ValueError, match="attention_mask"):
            patch(model)(**inputs, joint_attention_kwargs={"attention_mask": torch.ones(313)})
    patch(model).set_attn_processor(Custom())
    with pytest.raises(RuntimeError, match="replaced by Custom"):
        model(**inputs)
    with pytest.raises(ValueError, match="would lose the work of Custom"):
        patch(model)
    assert unpatch(model)(**inputs).sample.isfinite().all()


def test_context_parallelism_is_refused(model, make_inputs):
    from diffusers import ContextParallelConfig, ParallelConfig

    patch(model)._parallel_config = ParallelConfig(ContextParallelConfig(ulysses_degree=2))
    for call in lambda: model(**make_inputs()), lambda: patch(model):
        with pytest.raises(ValueError, match="context parallelism"):
            call()


def test_without_the_kernels_the_import_names_the_command():
    program = f"import sys; sys.path = {sys.path}; sys.modules['mosaic_kernels'] = None;"
    command = [sys.executable, "-c", program + "import attn_kernels_diffusers"]
    assert (
        "pip install ./packages/mosaic"
        in subprocess.run(command, capture_output=True, text=True).stderr
    )


@pytest.mark.gpu
@pytest.mark.parametrize("keep", [1, 0.4])
def test_on_the_gpu(model, make_inputs, keep):
    """In bf16 it errs at most twice as much as the stock model does."""
    inputs = make_inputs()
    on_gpu = {name: x.cuda() for name, x in inputs.items()}

    def error(model):
        exact = model(**inputs).sample
        with torch.autocast("cuda", torch.bfloat16):
            return (copy.deepcopy(model).cuda()(**on_gpu).sample.cpu() - exact).norm()

    assert error(patch(copy.deepcopy(model), keep)) <= 2 * error(model)
