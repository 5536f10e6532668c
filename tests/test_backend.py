"""torch.compile(model, backend="torch_ext")."""

import copy
import subprocess
import sys

import pytest
import timm
import torch
import torchvision
from expecttest import assert_expected_inline
from torch.utils.checkpoint import checkpoint

import torch_ext
from tests.checks import kernel_ops, noise
from tests.layouts import DENSE, channels_last
from tests.runs import calls_in
from tests.test_patterns import Gated
from torch_ext._ops import batch_norm
from torch_ext.fusion import _dynamo, backend


def network():
    shortcut = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 1), torch.nn.BatchNorm2d(16))
    return torch.nn.Sequential(
        timm.models._efficientnet_blocks.InvertedResidual(
            8, 8, exp_ratio=2, se_layer=timm.layers.SEModule
        ),
        torchvision.models.resnet.BasicBlock(8, 16, downsample=shortcut),
        torch.nn.Conv2d(16, 16, 7, padding="same", groups=16),
        torch.nn.AvgPool2d(2),
        torch.nn.AdaptiveAvgPool2d(1),
    )


class Checkpointed(torch.nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


@pytest.fixture(autouse=True)
def every_norm_is_large(monkeypatch):
    monkeypatch.setattr(batch_norm, "_SMALLEST_COMPILED", 0)


def rewritten(model, x):
    lines = []

    def record(module, inputs):
        lines.append(str(_dynamo.rewrite(module, backend.example_of)))
        lines.append(calls_in(module.graph, lambda source: source[0]))
        return module

    with torch.no_grad():
        expected = copy.deepcopy(model)(x)
        torch.testing.assert_close(
            torch.compile(model, backend=record, fullgraph=True)(x), expected
        )
    torch.compiler.reset()
    return "\n".join(lines)


def test_rewritten_graphs():
    x = channels_last(torch.randn(2, 8, 6, 6))
    texts = [
        rewritten(network(), x),
        rewritten(torch_ext.accelerate(network()), x),
        rewritten(network().eval(), x),
        rewritten(network(), x.contiguous()),
        rewritten(torchvision.models.resnet.BasicBlock(8, 8), x.contiguous()),
    ]
    assert_expected_inline(
        "\n\n".join(texts),
        """\
{}
conv2d [Norm+relu > Depthwise > Norm+relu > Excite+sigmoid] conv2d [Norm+residual] conv2d [Norm+relu] conv2d conv2d [Norm] [Norm+residual+relu] [Depthwise] [Pool] adaptive_avg_pool2d

{}
conv2d [Norm+relu > Depthwise > Norm+relu > Excite+sigmoid] conv2d [Norm+residual] conv2d [Norm+relu] conv2d conv2d [Norm] [Norm+residual+relu] [Depthwise] avg_pool2d stock[Pool]

{}
conv2d [Norm+relu > Depthwise > Norm+relu > Excite+sigmoid] conv2d batch_norm add conv2d batch_norm relu conv2d batch_norm conv2d batch_norm iadd relu [Depthwise] [Pool] adaptive_avg_pool2d

{'layout_optimization': False}
conv2d [Norm+relu > Depthwise > Norm+relu > Excite+sigmoid] conv2d [Norm+residual] conv2d [Norm+relu] conv2d conv2d [Norm] [Norm+residual+relu] [Depthwise] [Pool] adaptive_avg_pool2d

{}
conv2d add_ batch_norm relu conv2d add_ batch_norm iadd relu""",
    )


def step(model, x):
    output = model(x)
    gradients = torch.autograd.grad(output.square().sum(), [*model.parameters()])
    return output.clone(), [gradient.clone() for gradient in gradients], [*model.buffers()]


def settings_of_inductor():
    return torch._inductor.config.get_config_copy() | {"unsafe_marked_cacheable_functions": None}


@pytest.mark.parametrize("layout", DENSE)
def test_trains_as_stock_at_any_batch_size(layout, device):
    stock = network().to(device)
    ours = copy.deepcopy(stock)
    ours = torch_ext.accelerate(ours) if layout == "contiguous" else ours
    compiled = torch.compile(ours, backend="torch_ext", fullgraph=True)
    config = settings_of_inductor()
    for batch in (3, 5):
        x = DENSE[layout](noise(batch, 8, 10, 10, seed=batch).to(device, torch.float32))
        torch._dynamo.mark_dynamic(x, 0)
        stance = torch.compiler.set_stance("default" if batch == 3 else "fail_on_recompile")
        with stance, kernel_ops() as called:
            found = step(compiled, x)
        torch.testing.assert_close(found, step(stock, x), rtol=1e-4, atol=1e-4)
    assert called["_depthwise_normed_backward"] == (device == "cpu" or layout == "channels_last")
    assert settings_of_inductor() == config


def test_inference_under_autocast_with_every_size_dynamic(device):
    stock = network()[:1].to(device).eval()
    compiled = torch.compile(
        copy.deepcopy(stock), backend="torch_ext", dynamic=True, fullgraph=True
    )
    x = channels_last(torch.randn(3, 8, 10, 12, device=device))
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        compiled(x)
        with kernel_ops() as called:
            torch.testing.assert_close(compiled(x), stock(x), rtol=0.02, atol=0.02)
    gated = ["_squeeze_excite_gates", "_pointwise_tiled_infer"]
    rest = gated if device == "cuda" else ["_squeeze_excite_forward"]
    assert called == dict.fromkeys(["_depthwise_normed_infer", *rest], 1)


def test_checkpointed_block(device):
    stock, x = (
        Checkpointed(network()[0]).to(device),
        channels_last(torch.randn(3, 8, 6, 6, device=device)),
    )
    compiled = torch.compile(copy.deepcopy(stock), backend="torch_ext", fullgraph=True)
    with kernel_ops() as called:
        found = step(compiled, x)
    # Compiled checkpoints update running statistics once, as with no checkpoint.
    torch.testing.assert_close(found, step(stock[0], x), rtol=1e-4, atol=1e-4)
    assert called["_depthwise_normed_backward"]


def test_a_view_of_the_result_still_works():
    conv = torch.nn.Conv1d(4, 4, 3, groups=4)
    x = torch.randn(2, 9, 4)
    function = torch.compile(lambda x: conv(x.mT).view(2, -1), backend="torch_ext")
    with torch.no_grad():
        torch.testing.assert_close(function(x), conv(x.mT).reshape(2, -1))


class Subsampling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(8, 8, 3, 2, 1), torch.nn.BatchNorm2d(8)

    def forward(self, x):
        return torch.relu(self.norm(self.conv(x)) + x[:, :, ::2, ::2])


def test_a_slice_between_a_norm_and_its_sum():
    found = rewritten(Subsampling(), channels_last(torch.randn(2, 8, 6, 6)))
    assert_expected_inline(
        found,
        """\
{}
conv2d getitem [Norm+residual+relu]""",
    )


@pytest.mark.parametrize("accelerates", [False, True])
def test_the_gated_convolution_is_found(accelerates, device):
    stock, x = Gated().to(device), channels_last(torch.randn(2, 4, 6, 6, device=device))
    model = torch_ext.accelerate(copy.deepcopy(stock)) if accelerates else copy.deepcopy(stock)
    assert_expected_inline(
        rewritten(model, x),
        """\
{}
conv2d [Glu+silu+silu]""",
    )
    step(compiled := torch.compile(model, backend="torch_ext", fullgraph=True), x)
    with kernel_ops() as called:
        found = step(compiled, x)
    torch.testing.assert_close(found, step(stock, x), rtol=1e-4, atol=1e-4)
    assert called["_glu"] == 2


def test_fakes_of_tensors_own_class_are_rewritten():
    def record(module, inputs):
        for node in module.graph.nodes:
            if isinstance(fake := node.meta.get("example_value"), torch.Tensor):
                node.meta["example_value"] = torch.empty_strided(
                    fake.shape, fake.stride(), dtype=fake.dtype, device="meta"
                )
        _dynamo.rewrite(module, backend.example_of)
        return module

    with kernel_ops() as called:
        torch.compile(network(), backend=record, fullgraph=True)(
            channels_last(torch.randn(2, 8, 6, 6))
        )
    assert called["_depthwise_normed_forward"] == 1


def test_mode_and_options_reach_inductor(monkeypatch):
    seen = []

    def compile_fx(module, inputs, config_patches):
        seen.append(config_patches)
        return module

    monkeypatch.setattr(backend, "compile_fx", compile_fx)
    for keywords in ({"mode": "reduce-overhead"}, {"options": {"epilogue-fusion": False}}):
        torch.compile(torch.nn.ReLU(), backend="torch_ext", **keywords)(torch.ones(1))
    assert seen == [{"triton.cudagraphs": True}, {"epilogue_fusion": False}]


@pytest.mark.cuda
def test_reduce_overhead_replays_cuda_graphs():
    stock, x = network().cuda(), channels_last(torch.randn(4, 8, 10, 10, device="cuda"))
    compiled = torch.compile(copy.deepcopy(stock), backend="torch_ext", mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        with kernel_ops() as called:
            found = step(compiled, x)
        torch.testing.assert_close(found, step(stock, x), rtol=1e-4, atol=1e-4)
    assert not called


@pytest.mark.parametrize("backend", ["torch_ext", "inductor"])
def test_inductor_knows_our_ops_before_it_meets_them(backend):
    program = f"""
import torch, torch_ext, torch._inductor.config
torch._inductor.config.implicit_fallbacks = False
torch._inductor.config.force_disable_caches = True
layer = torch_ext.nn.DepthwiseConv2d(4, 3)
torch.compile(layer, backend="{backend}")(torch.randn(2, 4, 5, 5)).backward(torch.ones(2, 4, 3, 3))
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-2000:]
