"""Other tools treat an accelerated model as they treat the stock one."""

import copy
import importlib
import io
import pickle
import sys

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_ext
from tests.checks import kernel_ops, noise, stock_ops
from tests.layouts import LAYOUTS
from tests.test_blocks import Block, image, pair, step, two_blocks
from tests.test_reader import function_from
from torch_ext import accelerate, revert

either_way = pytest.mark.parametrize("keep_classes", [False, True])


def separable():
    layers = nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.BatchNorm2d(4), nn.ReLU()
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Conv2d(4, 2, 1)).double()


def both(make, keep_classes):
    stock = make().double()
    return accelerate(copy.deepcopy(stock), keep_classes=keep_classes), stock


def classes_of(model):
    return [type(module) for module in model.modules()]


def test_blocks_keep_their_classes_and_so_can_layers(device):
    ours, stock = (model.to(device) for model in both(two_blocks, keep_classes=True))
    assert classes_of(ours) == classes_of(stock)
    with stock_ops() as left:
        found = step(ours, image().to(device))
    torch.testing.assert_close(found, step(stock, image().to(device)))
    assert not left["batch_norm"] and not left["relu"]
    changed = set(classes_of(accelerate(ours))) - set(classes_of(stock))
    assert {kind.__name__ for kind in changed} == {
        "BatchNorm2d",
        "DepthwiseConv2d",
        "NormActSurvivor",
    }


def replica_of(module):
    twin = module._replicate_for_data_parallel()
    twin._modules = {name: replica_of(child) for name, child in module._modules.items()}
    vars(twin).update(module._parameters)
    return twin


def shallow_copy_of(module):
    twin = copy.copy(module)
    twin._modules = {name: shallow_copy_of(child) for name, child in module._modules.items()}
    twin._parameters = dict(module._parameters)
    return twin


@either_way
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), shallow_copy_of, replica_of],
)
def test_each_copy_uses_its_own_weights(duplicate, compiles, keep_classes):
    found = []
    for model in both(lambda: nn.Sequential(separable()[:3], Block()), keep_classes):
        model(image())
        twin = duplicate(model)
        for layer in twin.modules():
            if isinstance(getattr(layer, "weight", None), torch.Tensor):
                layer.weight = (
                    nn.Parameter(layer.weight * 2) if layer._parameters else layer.weight * 2
                )
        with kernel_ops() as called:
            found.append(
                [
                    (torch.compile(twin, backend="eager") if compiles else twin)(image()),
                    model(image()),
                ]
            )
        found[-1].append(twin(image()))
        assert bool(called) == (len(found) == 1)
    torch.testing.assert_close(*found)


@pytest.mark.cuda
@either_way
def test_data_parallel(keep_classes):
    ours, stock = (
        nn.DataParallel(model.cuda(), [0, 0]) for model in both(two_blocks, keep_classes)
    )
    x = torch.cat([image(), image() + 1]).cuda()
    torch.testing.assert_close(step(ours, x)[:2], step(stock, x)[:2])


@either_way
@pytest.mark.parametrize("how", ["wrapped", "in place", "with a hook"])
def test_compiling_makes_one_graph(how, keep_classes):
    (ours, stock), graphs = both(two_blocks, keep_classes), []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    if how == "with a hook":
        for model in (ours, stock):
            model[0].register_forward_hook(lambda module, inputs, output: output + 1)
    compiled = (
        ours.compile(**options) or ours if how == "in place" else torch.compile(ours, **options)
    )
    torch.testing.assert_close(step(compiled, image()), step(stock, image()))
    assert len(graphs) == 1


@either_way
def test_fx_sees_stocks_nodes_and_follows_the_mode(keep_classes):
    ours, stock = map(
        torch.fx.symbolic_trace, both(lambda: two_blocks().extend(separable()), keep_classes)
    )
    assert ours.code == stock.code
    torch.testing.assert_close(ours.eval()(image()), stock.eval()(image()))
    torch.testing.assert_close([*ours.buffers()], [*stock.buffers()])


@either_way
def test_torchvisions_feature_extractor(keep_classes):
    tools = torchvision.models.feature_extraction
    ours, stock = both(lambda: torchvision.models.mobilenet_v2(width_mult=0.25), keep_classes)
    assert tools.get_graph_node_names(ours) == tools.get_graph_node_names(stock)
    nodes = ["features.1.conv.2", "features.3.add"]
    found = [
        tools.create_feature_extractor(model, nodes).eval()(noise(2, 3, 32, 32, seed=0))
        for model in (ours, stock)
    ]
    torch.testing.assert_close(*found)


CUSTOM_CODE = """
import torch, transformers

class TinyConfig(transformers.PretrainedConfig):
    model_type = "tiny"

class Tiny(transformers.PreTrainedModel):
    config_class = TinyConfig

    def __init__(self, config):
        super().__init__(config)
        self.norm, self.act = torch.nn.BatchNorm2d(4), torch.nn.ReLU()
        self.post_init()

    def forward(self, x):
        return self.act(self.norm(x))

TinyConfig.register_for_auto_class()
Tiny.register_for_auto_class("AutoModel")
"""


def test_save_pretrained_of_a_custom_code_model(tmp_path, monkeypatch):
    import transformers

    (tmp_path / "tiny_code.py").write_text(CUSTOM_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    code = importlib.import_module("tiny_code")
    model, x = accelerate(code.Tiny(code.TinyConfig())), image().float()
    model(x)
    model.save_pretrained(tmp_path / "saved")
    loaded = transformers.AutoModel.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    torch.testing.assert_close(loaded(x), model.eval()(x))
    del sys.modules["tiny_code"]


def test_a_base_class_that_counts_its_subclasses():
    class Registered(Block):
        def __init_subclass__(cls):
            raise AssertionError("a class was made")

    ours, stock = pair(Registered)
    torch.testing.assert_close(ours(image()), stock(image()))


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False)
    torch.manual_seed(0)
    return peft.get_peft_model(model, config)


def with_fused_modules(model):
    return torch.ao.quantization.fuse_modules(model.eval(), ["0", "1", "2"])


def prepared_for_qat(model):
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model.float())


def made_private(model):
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    assert len(validator.validate(model)) == 1
    return validator.fix(model).double()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", [with_lora, with_fused_modules, prepared_for_qat, made_private])
def test_tools_that_go_by_a_layers_class(tool):
    ours, stock = map(tool, both(separable, keep_classes=True))
    assert classes_of(ours) == classes_of(stock)
    x = image().to(next(stock.parameters()))
    torch.testing.assert_close(ours(x), stock(x))


@either_way
def test_parametrized_afterwards_and_then_reverted(keep_classes):
    ours, stock = both(separable, keep_classes)
    for model in (ours, stock):
        nn.utils.parametrizations.weight_norm(model[0])
    torch.testing.assert_close(step(ours, image()), step(stock, image()))
    with kernel_ops() as called:
        torch.testing.assert_close(revert(ours)(image()), stock(image()))
    assert not called and str(ours) == str(stock)
    nn.utils.parametrize.remove_parametrizations(
        ours[0], "weight"
    )._load_state_dict_pre_hooks.clear()
    assert b"torch_ext" not in pickle.dumps(ours)


def shard_and_revert(rank, store):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    ours, stock = pair(separable)
    for model in (ours, stock):
        for module in (model[0], model[1], model):
            fully_shard(module, mesh=mesh)
    torch.testing.assert_close(ours(image()), stock(image()))
    with kernel_ops() as called:
        torch.testing.assert_close(revert(ours)(image()), stock(image()))
    assert not called and str(ours) == str(stock)
    assert not any(
        "torch_ext" in base.__module__ for kind in classes_of(ours) for base in kind.__mro__
    )
    torch.distributed.destroy_process_group()


def test_sharded_afterwards_and_then_reverted(tmp_path):
    torch.multiprocessing.spawn(shard_and_revert, (tmp_path / "store",))


@either_way
def test_per_sample_gradients(keep_classes, device):
    found = []
    for model in both(lambda: nn.Sequential(Block(), separable()), keep_classes):
        weights = dict(model.to(device).eval().named_parameters())

        def loss(weights, x, model=model):
            return torch.func.functional_call(model, weights, x[None]).square().sum()

        x = image().to(device)
        found.append([torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)])
        found[-1].append(torch.autograd.functional.jacobian(model.train(), x, vectorize=True))
    torch.testing.assert_close(*found)


def test_a_transform_of_a_model_in_training_still_counts_its_batches():
    ours, stock = pair(separable)
    found, x = torch.func.grad(lambda x: ours(x).sum())(image()), image().requires_grad_()
    torch.testing.assert_close((found,), torch.autograd.grad(stock(x).sum(), x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@either_way
def test_flop_counter(keep_classes, device):
    counts = []
    for model in both(two_blocks, keep_classes):
        with FlopCounterMode(display=False) as counter, kernel_ops() as called:
            step(model.to(device), image().to(device))
        counts.append({name: sum(ops.values()) for name, ops in counter.get_flop_counts().items()})
        assert bool(called) == (len(counts) == 1)
    assert counts[0] == counts[1]


def test_a_default_device_is_no_tracer(device):
    ours, stock = (model.to(device) for model in pair(two_blocks))
    x = image().to(device).contiguous()  # cuDNN has no other layout for float64
    with torch.device(device), stock_ops() as left:
        found = ours(x)
    torch.testing.assert_close(found, stock(x))
    assert not left["relu"] and not left["add"]


@either_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rank", [1, 2])
def test_a_converted_layer_gives_stocks_strides(rank, dtype, keep_classes, device):
    conv, norm, pool = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm", "AvgPool"))
    makers = [
        lambda: conv(8, 8, 3, groups=8),
        lambda: norm(8),
        lambda: norm(8).eval(),
        lambda: pool(2),
    ]
    makers += [lambda: nn.Sequential(norm(8), nn.ReLU(), conv(8, 8, 3, groups=8), nn.SiLU())]
    makers += [lambda: conv(8, 8, 3, groups=8).to(memory_format=torch.channels_last)]
    for make in makers:
        ours, stock = (model.to(device, dtype) for model in both(make, keep_classes))
        for name, layout in LAYOUTS.items():
            x = layout(noise(2, 8, *[6] * rank, seed=0).to(device, dtype))
            aligned = x.as_strided(x.shape, x.stride(), 0)  # or cuDNN may crash
            with kernel_ops() as called:
                assert ours(x).stride() == stock(aligned).stride(), (stock, name)
            assert called


def test_a_view_after_a_compiled_layer():
    ours, stock = pair(lambda: nn.Conv1d(4, 4, 3, groups=4))
    x = noise(2, 9, 4, seed=0).mT
    compiled = torch.compile(lambda x: ours(x).view(2, -1), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), stock(x).view(2, -1))


@pytest.mark.parametrize(
    "parameters, start, call",
    [
        ("x, scale", "x = x * scale", lambda model, x: model(x, 2.0)),
        (
            "x, *, mask=None",
            "x = x if mask is None else x * mask",
            lambda model, x: model(x, mask=x),
        ),
        ("x, **options", "pass", lambda model, x: model(x=x, target=1)),
        ("x", "n, c, h, w = x.shape; x = x / (h * w)", lambda model, x: model(x)),
        ("x", "assert x.shape[1] == 4, f'got {x.shape}'", lambda model, x: model(x)),
    ],
)
def test_ordinary_forwards_are_fused(parameters, start, call):
    body = f"{start}\n    return self.relu(self.norm(self.conv(x)) + x)"
    forward = function_from(f"def forward(self, {parameters}):\n    {body}")
    ours, stock = pair(type("Ordinary", (Block,), {"forward": forward}))
    with stock_ops() as left:
        found = call(ours, image())
    torch.testing.assert_close(found, call(stock, image()))
    assert not left["relu"] and not left["add"]


@pytest.mark.filterwarnings("ignore")
def test_lightning_and_accelerate_train_it_as_stock(device):
    import lightning
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, x):
            return self.model(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    found = []
    for model in pair(two_blocks):
        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=2, **quiet)
        trainer.fit(Task(model), torch.utils.data.DataLoader(image(), batch_size=3))
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = Accelerator(cpu=device == "cpu", mixed_precision="bf16")
        prepared = accelerator.prepare(model)
        with kernel_ops() as called:
            accelerator.backward(prepared(image().to(device)).square().mean())
        assert bool(called) == (not found)
        found.append([model.state_dict(), [parameter.grad for parameter in model.parameters()]])
        AcceleratorState._reset_state(reset_partial_state=True)
    torch.testing.assert_close(*found)


def test_a_reverted_timm_model_leaves_nothing_of_ours_in_a_file():
    model, file = accelerate(timm.create_model("test_efficientnet")), io.BytesIO()
    torch.save(torch_ext.revert(model), file)
    assert b"torch_ext" not in file.getvalue()
