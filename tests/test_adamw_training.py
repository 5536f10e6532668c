"""The optimizers in training loops: checkpoints, scalers, graphs, the compiler and ranks."""

import copy
import functools
import inspect
import io
import itertools
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.cases.adamw import (
    TransformersByDefinition,
    assert_follows,
    assert_same,
    give_gradients,
    make_params,
    params_of,
    snapshot,
    stock_adamw,
    train,
)
from tests.checks import DTYPES, assert_close, message_of, noise
from tests.layouts import channels_last
from torch_ext.optim import AdamW, TransformersAdamW

BF16, FP16, FP32, FP64 = DTYPES


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def resume(kind, source, device, **options):
    optimizer = kind([p.detach().to(device, copy=True) for p in params_of(source)], **options)
    optimizer.load_state_dict(through_a_file(source.state_dict()))
    return optimizer


def test_arguments_and_state_dict_are_stocks(device):
    ours, stock = (inspect.signature(kind).parameters for kind in (AdamW, torch.optim.AdamW))
    for mine, theirs in zip(ours.values(), stock.values(), strict=False):
        assert (mine.name, mine.kind, mine.default) == (theirs.name, theirs.kind, theirs.default)
    ours, stock = (train(kind(make_params(device)), 2) for kind in (AdamW, torch.optim.AdamW))
    assert isinstance(ours, torch.optim.AdamW)
    assert ours.state_dict()["param_groups"] == stock.state_dict()["param_groups"]
    torch.testing.assert_close(ours.state_dict()["state"], stock.state_dict()["state"])


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("kinds", [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)])
def test_checkpoints_load_both_ways(kinds, fused, device):
    first = train(kinds[0](make_params(device), lr=0.1, amsgrad=True, fused=fused), 3)
    second = train(resume(kinds[1], first, device), range(3, 6))
    assert_follows(second, train(stock_adamw(make_params(dtype=FP64), lr=0.1, amsgrad=True), 6))


def test_checkpoints_of_transformers_load(device):
    old = train(TransformersByDefinition(make_params(dtype=FP64), lr=0.1, weight_decay=0.5), 3)
    assert type(old.state_dict()["state"][0]["step"]) is int
    ours = resume(TransformersAdamW, old, device)
    assert_follows(train(ours, range(3, 6)), train(old, range(3, 6)))


@pytest.mark.parametrize("kind", [AdamW, TransformersAdamW])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"state_dtype": FP32},
        {"compensation": "kahan"},
        {"compensation": "stochastic", "seed": 5},
    ],
    ids=str,
)
def test_resuming_changes_no_bit(options, kind, device):
    whole, half = (train(kind(make_params(device, BF16), lr=0.01, **options), n) for n in (6, 3))
    assert_same(snapshot(train(resume(kind, half, device), range(3, 6))), snapshot(whole))


def test_loading_a_stock_checkpoint_keeps_our_settings_and_wide_state(device):
    shapes = [(2, 8, 3, 3)]
    for saved, options in [(BF16, {"state_dtype": FP32, "compensation": "kahan"}), (FP32, {})]:
        stock = train(stock_adamw(make_params(device, saved, shapes)), 1)
        (param,) = make_params(device, BF16, shapes, channels_last)
        ours = AdamW([param], **options)
        ours.load_state_dict(stock.state_dict())
        assert_same(ours.state[param]["exp_avg_sq"], snapshot(stock)[0]["exp_avg_sq"].float())
        assert ours.state[param]["exp_avg"].stride() == param.stride()
        assert ("residual" in train(ours, 1).state[param]) == bool(options)
        assert snapshot(stock)[0]["step"] == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_copies_step_alike_and_independently(duplicate, device):
    optimizer = train(AdamW(make_params(device, BF16), max_grad_norm=1, compensation="kahan"), 1)
    twin, before = duplicate(optimizer), snapshot(optimizer)
    train(optimizer, [1])
    assert_same(snapshot(twin), before)
    assert_same(snapshot(train(twin, [1])), snapshot(optimizer))


def test_schedulers_hooks_closures_new_groups_and_missing_gradients(device):
    def run(kind, device, dtype):
        params, events = make_params(device, dtype), []
        optimizer = kind(params[:3], lr=0.1)
        optimizer.register_step_pre_hook(lambda *_: events.append("pre"))
        optimizer.register_step_post_hook(lambda *_: events.append("post"))
        optimizer.step()
        optimizer.add_param_group({"params": params[3:], "weight_decay": 0.5})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        for step in range(6):

            def closure(step=step):
                give_gradients(params, step)
                params[0].grad = params[step].grad = None
                return step, torch.is_grad_enabled()

            with torch.no_grad():
                events.append(optimizer.step(closure))
            schedule.step()
        return optimizer, events

    (exact, expected), (ours, events) = run(stock_adamw, "cpu", FP64), run(AdamW, device, FP32)
    assert events == expected
    assert_follows(ours, exact, make_params(dtype=FP64))


@pytest.mark.parametrize("where", ["cpu", "beside"])
def test_tensor_hyperparameters(where, device):
    lr, *betas = torch.tensor([0.125, 0.5, 0.75], device=device if where == "beside" else "cpu")
    ours = train(AdamW(make_params(device), lr=lr.half(), betas=(betas[0].double(), betas[1])), 2)
    assert_follows(
        ours, train(stock_adamw(make_params(dtype=FP64), lr=0.125, betas=(0.5, 0.75)), 2)
    )


@pytest.mark.parametrize("clipping", [None, "in the step", "after unscale_"])
def test_grad_scaler(clipping, device):
    params, scaler = make_params(device), torch.amp.GradScaler(device, init_scale=1024)
    ours = AdamW(params, lr=0.1, eps=1e-3, max_grad_norm=1 if clipping == "in the step" else None)
    scaler.scale(params[1])

    def step(index, overflows=False):
        give_gradients(params, index, scale=1024)
        if overflows:
            params[2].grad[7] = torch.inf
        if clipping == "after unscale_":
            scaler.unscale_(ours)
            torch.nn.utils.clip_grad_norm_(params, 1)
        scaler.step(ours)
        scaler.update()

    step(0), step(1)
    exact = stock_adamw(make_params(dtype=FP64), lr=0.1, eps=1e-3)
    assert_follows(ours, train(exact, 2, clip=1 if clipping else None))
    before = snapshot(ours)
    step(2, overflows=True)
    assert_same(snapshot(ours), before)
    assert scaler.get_scale() == 512


@pytest.mark.parametrize("kind", [AdamW, TransformersAdamW])
def test_unfused_leaves_unscaling_to_lightning_and_skipping_to_accelerate(kind, device):
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer
    from lightning.pytorch.plugins import MixedPrecision

    Accelerator(cpu=True)
    params, scaler = make_params(device), torch.amp.GradScaler(device, init_scale=1024)
    optimizer = kind(params, fused=False)
    scaler.scale(params[1])
    give_gradients(params, 0)
    MixedPrecision("16-mixed", device, scaler).clip_gradients(optimizer, 0.5)
    assert torch.nn.utils.get_total_norm([param.grad for param in params]) <= 0.501

    wrapped = AcceleratedOptimizer(optimizer, False, scaler)
    for overflows in (False, True):
        give_gradients(params, 0, scale=torch.inf if overflows else 1024)
        wrapped.step()
        assert wrapped.step_was_skipped == overflows
    assert snapshot(optimizer)[0]["step"] == 1


def test_schedules_that_overshoot_zero(device):
    optimizers = AdamW(make_params(device)), stock_adamw(make_params(dtype=FP64))
    for optimizer in optimizers:
        for index, lr in enumerate([0.1, -1e-9, -1e-3]):
            optimizer.param_groups[0].update(lr=lr, weight_decay=lr)
            train(optimizer, [index])
    assert_follows(*optimizers)


@pytest.mark.parametrize("is_loaded", [True, False])
@pytest.mark.parametrize("counter", [torch.Tensor.long, torch.Tensor.double, int])
def test_step_counters_of_any_type(counter, is_loaded, device):
    ours = train(AdamW(make_params(device), lr=0.1), 2)
    saved = ours.state_dict()
    for state in (saved["state"] if is_loaded else ours.state).values():
        state["step"] = counter(state["step"].cpu())
    if is_loaded:
        ours.load_state_dict(saved)
    assert_follows(train(ours, [2]), train(stock_adamw(make_params(dtype=FP64), lr=0.1), 3))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_neither_waits_for_the_gpu_nor_takes_much_memory():
    params, scaler = make_params("cuda", shapes=[(1000, 3000)]), torch.amp.GradScaler()
    optimizer = train(AdamW(params, lr=torch.tensor(0.1, device="cuda"), max_grad_norm=1), 1)
    scaler.scale(params[0][0])
    params[0].grad = params[0].grad.T.contiguous().T
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        scaler.step(optimizer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 2**16


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_graph_replay_follows_a_tensor_learning_rate():
    def make():
        lr, params = torch.tensor(0.1, device="cuda"), make_params("cuda", BF16)
        give_gradients(params, 0)
        return AdamW(params, lr=lr, max_grad_norm=1, compensation="stochastic")

    captured, eager, graph = make(), make(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="one step"):
        captured.step()
    captured.step(), eager.step()
    with torch.cuda.graph(graph):
        captured.step()
    for lr in (1e-2, 1e-3, 0):
        for optimizer in (captured, eager):
            optimizer.param_groups[0]["lr"].fill_(lr)
            params_of(optimizer)[0].grad.mul_(-2)
        graph.replay(), eager.step()
        assert_same([snapshot(captured), captured.grad_norm], [snapshot(eager), eager.grad_norm])


@pytest.mark.cuda
def test_parameters_on_the_cpu_and_on_a_gpu():
    ours = AdamW(make_params("cuda") + make_params("cpu"), lr=0.1, eps=1e-3, max_grad_norm=1)
    exact = stock_adamw(make_params(dtype=FP64) + make_params(dtype=FP64), lr=0.1, eps=1e-3)
    assert_follows(train(ours, 2), train(exact, 2, clip=1))
    ours.max_grad_norm, ours.state[params_of(ours)[-1]]["exp_avg"] = None, torch.zeros(3)
    before = snapshot(ours)
    with pytest.raises(RuntimeError, match="expected exp_avg of parameter"):
        ours.step()
    assert_same(snapshot(ours), before)


def test_compiled_step_does_not_recompile_under_a_schedule(device):
    found = []
    for compiles in (True, False):
        optimizer = AdamW(make_params(device), max_grad_norm=1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        step = torch.compile(optimizer.step) if compiles else optimizer.step
        for index in range(6):
            give_gradients(params_of(optimizer), index)
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                step()
            schedule.step()
        found.append(snapshot(optimizer))
    assert_same(*found)


def test_differentiable_step(device):
    def gradient(kind):
        (leaf,) = make_params(device, FP64, [(9,)])
        param = leaf.clone()
        param.grad = leaf.square()
        optimizer = kind([leaf], lr=0.1, eps=0.1, differentiable=True)
        optimizer.param_groups[0]["params"] = [param]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            optimizer.step()
        return torch.autograd.grad(param.square().sum(), leaf)

    torch.testing.assert_close(gradient(AdamW), gradient(stock_adamw), rtol=1e-5, atol=1e-6)


def test_backward_after_a_step_raises(device):
    (param,) = make_params(device, shapes=[(4,)])
    loss = param.square().sum()
    train(AdamW([param]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_settings():
    def construct(**options):
        return message_of(lambda: AdamW(make_params(), **options))

    def add_group(**options):
        optimizer = TransformersAdamW(make_params())
        message = message_of(
            lambda: optimizer.add_param_group({"params": make_params(), **options})
        )
        assert len(optimizer.param_groups) == 1
        return message

    messages = [
        construct(lr=-1),
        construct(lr=torch.ones(2)),
        construct(lr="1e-3"),
        construct(betas=(0.9, 1.0)),
        construct(betas=0.9),
        construct(eps=float("nan")),
        construct(max_grad_norm=0),
        construct(compensation=True),
        construct(state_dtype=torch.int8),
        construct(seed=0.5),
        add_group(weight_decay=-0.1),
        add_group(max_grad_norm=1),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: torch_ext.adamw: expected lr to be one number in [0, inf), got -1
ValueError: torch_ext.adamw: expected lr to be one number in [0, inf), got tensor([1., 1.])
ValueError: torch_ext.adamw: expected lr to be one number in [0, inf), got '1e-3'
ValueError: torch_ext.adamw: expected betas[1] to be one number in [0, 1), got 1.0
ValueError: torch_ext.adamw: expected two betas, got 0.9
ValueError: torch_ext.adamw: expected eps to be one number in [0, inf), got nan
ValueError: torch_ext.adamw: expected max_grad_norm to be None or a positive number, got 0
ValueError: torch_ext.adamw: expected compensation to be one of None, 'stochastic', 'kahan', got True
ValueError: torch_ext.adamw: expected state_dtype to be one of None, torch.float32, torch.bfloat16, torch.float16, got torch.int8
ValueError: torch_ext.adamw: expected seed to be an integer, got 0.5
ValueError: torch_ext.adamw: expected weight_decay to be one number in [0, inf), got -0.1
ValueError: torch_ext.adamw: expected max_grad_norm for the whole optimizer, got 'one for a parameter group'""",
    )


def test_a_fault_in_the_last_group_leaves_all_groups_alone(device):
    def attempt(spoil):
        first, *_, last = params = make_params(device)
        optimizer = train(AdamW([{"params": [first]}, {"params": params[1:]}]), 1)
        call = spoil(optimizer, last) or optimizer.step
        before = snapshot(optimizer)
        message = message_of(call)
        assert_same(snapshot(optimizer), before)
        return message

    def load(change):
        def spoil(optimizer, _):
            saved = copy.deepcopy(optimizer.state_dict())
            change(saved)
            return lambda: optimizer.load_state_dict(saved)

        return spoil

    listed_twice = attempt(lambda o, last: o.param_groups[0]["params"].append(last))
    assert "to have memory of its own" in listed_twice
    messages = [
        attempt(lambda _, last: setattr(last, "grad", last.grad.to_sparse())),
        attempt(lambda o, last: o.state[last].update(exp_avg=torch.zeros(3, device=device))),
        attempt(lambda o, _: o.param_groups[1].update(betas=(1.5, 0.9))),
        attempt(load(lambda saved: saved["state"][5].update(exp_avg=torch.zeros(3)))),
        attempt(load(lambda saved: saved["state"][5].pop("step"))),
        attempt(load(lambda saved: saved["param_groups"].pop())),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
RuntimeError: torch_ext.adamw: expected dense gradients, got a torch.sparse_coo one
RuntimeError: torch_ext.adamw: expected exp_avg of parameter 5 of shape [9001], got [3]
RuntimeError: torch_ext.adamw: expected beta1 in [0, 1), got 1.5
ValueError: torch_ext.adamw: expected exp_avg of parameter 5 of shape [9001], got [3]
ValueError: torch_ext.adamw: expected step in the state of parameter 5, got ['exp_avg', 'exp_avg_sq']
ValueError: torch_ext.adamw: expected a state dict with groups of [1, 5] parameters, got [1]""",
    )


def small_network(device, dtype=FP64):
    torch.manual_seed(0)
    layers = (
        torch.nn.Linear(64, 33),
        torch.nn.Tanh(),
        torch.nn.Linear(33, 1),
        torch.nn.Linear(1, 10),
    )
    return torch.nn.Sequential(*layers).to(device, dtype)


def test_training_on_digits_follows_stocks_loss_curve(device):
    from sklearn.datasets import load_digits

    images, labels = (torch.tensor(x, device=device) for x in load_digits(return_X_y=True))
    images, curves = images.float().view(-1, 1, 8, 8) / 16, []
    for kind, options in [(AdamW, {"max_grad_norm": 1}), (stock_adamw, {})]:
        torch.manual_seed(0)
        layers = (
            torch.nn.Conv2d(1, 8, 3),
            torch.nn.GELU(),
            torch.nn.Flatten(),
            torch.nn.Linear(288, 10),
        )
        model = torch.nn.Sequential(*layers).to(device)
        optimizer, losses = kind(model.parameters(), lr=0.01, **options), []
        for batch in torch.randint(len(images), (100, 64)):
            losses.append(F.cross_entropy(model(images[batch]), labels[batch]))
            optimizer.zero_grad()
            losses[-1].backward()
            if kind is stock_adamw:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        curves.append(torch.stack(losses))
    torch.testing.assert_close(*curves, rtol=2e-3, atol=1e-4)
    assert curves[0][-10:].mean() < 0.1 * curves[0][0]


def run_rank(rank, store, device):
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.optim import ZeroRedundancyOptimizer

    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    batches = noise(3, 2, 8, 64, seed=0).to(device)

    def fit(model, optimizer, batches, clip=None):
        for batch in batches:
            optimizer.zero_grad()
            model(batch.to(params_of(optimizer)[0].dtype)).square().mean().backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip) if clip else None
            optimizer.step()
        return norm

    whole, options = small_network(device), {"lr": 0.1, "eps": 1e-3}
    exact = stock_adamw(whole.parameters(), **options)
    norm = fit(whole, exact, batches, clip=0.1)

    for dtype, compensation in [(FP64, None), (BF16, "stochastic")]:
        model = torch.nn.parallel.DistributedDataParallel(
            small_network(device, dtype), gradient_as_bucket_view=True
        )
        torch.manual_seed(rank)
        ours = AdamW(model.parameters(), max_grad_norm=0.1, compensation=compensation, **options)
        fit(model, ours, batches[:, rank])
        ranks = [None, None]
        dist.all_gather_object(ranks, snapshot(ours))
        assert_same(*ranks)
        if compensation is None:
            assert_follows(ours, exact, list(small_network(device).parameters()))

    # The second rank's shard of the one-row layer is empty. The first bias is not sharded.
    model = small_network(device)
    model[0].bias.register_hook(lambda gradient: (dist.all_reduce(gradient), gradient / 2)[1])
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    fsdp.fully_shard(model, mesh=mesh, ignored_params={model[0].bias})
    first, second = (AdamW(model.parameters(), max_grad_norm=0.1, **options) for _ in range(2))
    fit(model, first, batches[:2, rank])
    second.load_state_dict(first.state_dict())
    fit(model, second, batches[2:, rank])
    assert_close(second.grad_norm, norm)
    for shard, expected in zip(model.parameters(), whole.parameters(), strict=True):
        if shard is not model[0].bias:
            shard, expected = (
                shard.to_local(),
                expected.tensor_split([-(-len(expected) // 2)])[rank],
            )
        assert_close(shard, expected)

    # FSDP1's shards are plain tensors. With `use_orig_params`, a rank has none of some parameters.
    for strategy, is_original in itertools.product(("FULL_SHARD", "NO_SHARD"), (False, True)):
        model = fsdp.FullyShardedDataParallel(
            small_network(device),
            sharding_strategy=fsdp.ShardingStrategy[strategy],
            device_id=batches.device,
            use_orig_params=is_original,
        )
        ours = AdamW(model.parameters(), max_grad_norm=0.1, **options)
        fit(model, ours, batches[:, rank])
        assert_close(ours.grad_norm, norm)
        with torch.no_grad():
            assert_close(model(batches[0, 0]), whole(batches[0, 0]))
        if is_original and strategy == "FULL_SHARD":
            last = AdamW(model.module[-1].parameters(), max_grad_norm=0.1)
            model(batches[0, rank]).sum().backward()
            last.step()
            assert last.grad_norm > 0

    for kind, given in [
        (AdamW, {"max_grad_norm": 1}),
        (functools.partial(AdamW, max_grad_norm=1), {}),
    ]:
        with pytest.raises(ValueError, match="clip_grad_norm_"):
            ZeroRedundancyOptimizer(whole.parameters(), kind, **given)
    ZeroRedundancyOptimizer(whole.parameters(), AdamW).step()
    dist.barrier()  # gloo aborts if its peer leaves with a message still under way
    dist.destroy_process_group()


def test_ddp_and_fsdp_on_two_ranks(device, tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store", device), nprocs=2)
