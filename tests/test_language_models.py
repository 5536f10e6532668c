"""transformers' models with a short causal convolution, in both ways of giving them ours."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import transformers

import torch_ext
from tests.checks import kernel_ops

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1}
MODELS = {
    "mamba": {"state_size": 4},
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 4, "n_groups": 1, "chunk_size": 4},
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "jamba": ATTENTION
    | EXPERTS
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    "qwen3_next": ATTENTION
    | EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
every_model = pytest.mark.parametrize("name", MODELS)
FORWARDS = "_depthwise_forward", "_causal_forward"


def made(name, device):
    torch.manual_seed(0)
    configuration = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(configuration)
    for key, parameter in model.named_parameters():  # or the convolution would hardly matter
        if "conv" in key or "in_proj" in key:
            torch.nn.init.normal_(parameter, std=0.3)
    return model.to(device)


def tokens(device, batch=2, length=12):
    return torch.randint(3, 50, (batch, length), generator=torch.Generator().manual_seed(1)).to(
        device
    )


def trained(model, ids, **others):
    with torch.backends.cudnn.flags(enabled=False):  # and so no TF32
        logits = model.train()(ids, use_cache=False, **others).logits
        return logits, torch.autograd.grad(
            logits.sin().sum(), [*model.parameters()], allow_unused=True
        )


def convolutions(call):
    with kernel_ops() as called:
        call()
    return sum(called[name] for name in FORWARDS)


@every_model
@pytest.mark.parametrize("checkpoints", [False, True])
def test_training(name, checkpoints, device):
    stock, ids = made(name, device), tokens(device)
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    if checkpoints:
        ours.gradient_checkpointing_enable()
    with kernel_ops() as called:
        found = trained(ours, ids)
    torch.testing.assert_close(found, trained(stock, ids), rtol=1e-3, atol=1e-3)
    assert called["_depthwise_backward"] > 0


@every_model
@pytest.mark.parametrize("prompt", [2, 9])
def test_generation(name, prompt, device):
    stock, ids = made(name, device).eval(), tokens(device, length=prompt)
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    with torch.backends.cudnn.flags(enabled=False):
        with kernel_ops() as called:
            found = ours.generate(ids, **options)
        expected = stock.generate(ids, **options)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-3, atol=1e-4)
    assert called["_causal_update"] == 5 * called["_depthwise_forward"] > 0


def test_autocast(device):
    stock, ids = made("mamba2", device), tokens(device)
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    with torch.autocast(device, torch.bfloat16):
        found, expected = (model(ids).logits for model in (ours, stock))
        assert convolutions(lambda: ours(ids)) == 2
    torch.testing.assert_close(found, expected, rtol=3e-2, atol=3e-2)


def test_packed_samples_equal_separate_ones(device):
    stock, ids, lengths = made("lfm2", device), tokens(device, 1), [1, 2, 9]
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    seq_idx = torch.arange(3).repeat_interleave(torch.tensor(lengths))[None].to(device, torch.int32)
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(device)
    logits, gradients = trained(ours, ids, seq_idx=seq_idx, position_ids=positions)
    parts = [trained(stock, part) for part in ids.split(lengths, 1)]
    totals = tuple(map(sum, zip(*(own for _, own in parts), strict=True)))
    expected = torch.cat([own for own, _ in parts], 1), totals
    torch.testing.assert_close((logits, gradients), expected, rtol=1e-3, atol=1e-3)


def test_only_accelerated_models_are_affected():
    stock, ids = made("mamba", "cpu"), tokens("cpu")
    ours = torch_ext.accelerate(copy.deepcopy(stock))
    assert convolutions(lambda: ours(ids)) == 2 and convolutions(lambda: stock(ids)) == 0
    assert convolutions(lambda: pickle.loads(pickle.dumps(ours))(ids)) == 2
    compiled = torch.compile(ours.backbone.layers[0], backend="eager", fullgraph=True)
    x = torch.randn(2, 5, 32)
    torch.testing.assert_close(compiled(x), stock.backbone.layers[0](x))
    torch_ext.revert(ours)
    assert convolutions(lambda: ours(ids)) == 0


def test_explain(capsys):
    torch_ext.explain(made("mamba2", "cpu"), tokens("cpu"))
    rows = [" ".join(line.split()[4:]) for line in capsys.readouterr().out.splitlines()]
    assert "Mamba2Mixer its causal_conv1d_fn is ours (cpu), with silu" in rows
    assert "Conv1d fused into one of ours" in rows


@pytest.mark.cuda  # transformers asks that package only for a GPU
def test_install(tmp_path):
    program = """
import torch, torch_ext
torch_ext.causal_conv1d.install()
from tests.test_language_models import *
model, ids = made("lfm2", "cuda"), tokens("cuda")
found = trained(model, ids)
print(convolutions(lambda: model(ids)))
with kernel_ops() as called:
    generated = model.eval().generate(ids, min_new_tokens=4, max_new_tokens=4, do_sample=False)
print(called["_causal_update"])
torch.save((found, generated), sys.argv[1])
"""
    path = tmp_path / "results.pt"
    printed = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert printed.stdout == "1\n3\n", printed.stderr
    stock, ids = made("lfm2", "cuda"), tokens("cuda")
    expected = (
        trained(stock, ids),
        stock.eval().generate(ids, min_new_tokens=4, max_new_tokens=4, do_sample=False),
    )
    torch.testing.assert_close(torch.load(path), expected, rtol=1e-3, atol=1e-3)
