"""What earlier releases stored still opens, and computes what it did."""

import copy
import json
from pathlib import Path

import pytest
import torch

import torch_ext
from tests.cases.adamw import params_of, snapshot, train
from tests.checks import kernel_ops
from tests.graphs import Rig

STORED = Path(__file__).parent / "stored"


def load(name):
    return torch.load(STORED / name, weights_only=False)


@pytest.mark.parametrize("name", ["model_0.1.pt", "blocks_0.1.pt"])
def test_pickled_model(name):
    stored = load(name)
    torch.testing.assert_close(stored["model"](stored["input"]), stored["output"])


@pytest.mark.parametrize("reverts", [False, True])
@pytest.mark.parametrize("name", ["layers_0.1.pt", "gate_0.1.pt", "layers_0.2.pt"])
def test_every_layer_class_and_mixin(name, reverts, device):
    if name.startswith("gate"):
        pytest.importorskip("diffusers")
    for label, stored in load(name).items():
        model, x = stored["model"], stored["input"].to(device)
        torch.testing.assert_close(model.state_dict(), stored["state"], rtol=0, atol=0)
        model = copy.deepcopy(model).to(device)
        model = torch_ext.revert(model) if reverts else model
        with kernel_ops() as called:
            found = model.train()(x), model.eval()(x)
        expected = stored["training"], stored["evaluation"]
        torch.testing.assert_close(found, expected, check_device=False)
        assert bool(called) != reverts, label


def test_pickled_blocks_still_fuse():
    pytest.importorskip("diffusers")
    stored = load("layers_0.1.pt") | load("gate_0.1.pt")
    for label in (
        "sequential",
        "subclass of sequential",
        "blocks",
        "norms with activations",
        "gate",
    ):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            stored[label]["model"](stored[label]["input"])
        called = {event.name.rstrip("_") for event in profile.events()}
        assert not called & {"aten::relu", "aten::hardtanh", "aten::silu"}, label


@pytest.mark.parametrize("name", ["adamw_0.1.pt", "adamw_modes_0.1.pt", "adamw_0.2.pt"])
def test_optimizers_go_on_as_they_would_have(name, device):
    for pickled, state_dict, expected in load(name):
        loaded = type(pickled)([p.detach().to(device, copy=True) for p in params_of(pickled)])
        loaded.load_state_dict(state_dict)
        loaded.max_grad_norm = pickled.max_grad_norm
        for optimizer in (pickled, loaded):
            found = snapshot(train(optimizer, range(2, 4)))
            torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch 2.14 exported these programs")
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("name", ["training", "decomposed"])
@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_exported_program(name, release):
    results = load(f"programs_{release}.pt")
    program = torch.export.load(STORED / f"{name}_{release}.pt2")
    torch.testing.assert_close(program.module()(results["input"]), results[name])


@pytest.mark.parametrize("name", ["every_node_1", "new_nodes_0.2"])
def test_graph_with_every_node(name, device):
    text, buffers = (STORED / f"{name}.json").read_text(), load(f"{name}.pt")
    rig = Rig(device)
    rig.graph = torch_ext.graph.pygraph(device=device)
    rig.graph.deserialize(text)
    assert json.loads(rig.graph.serialize())["nodes"] == json.loads(text)["nodes"]
    pack = {uid: t.to(device) if t.numel() > 1 else t for uid, t in buffers["before"].items()}
    rig.graph.execute(pack, rig.workspace())
    torch.testing.assert_close(pack, buffers["after"], check_device=False)
