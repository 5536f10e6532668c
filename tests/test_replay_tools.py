"""`cuda_graphs=True` on real models, and under the tools that run their loops."""

import functools

import lightning
import pytest
import timm
import torch
import torchvision
import transformers
from torchvision.models.detection.backbone_utils import BackboneWithFPN

import torch_ext
from tests.replay_helpers import STEPS, Net, assert_same, gradients, images, replays, train

pytestmark = pytest.mark.filterwarnings("error:.*is not replayed", "error:.*AccumulateGrad")


def detection_backbone():
    body = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    return BackboneWithFPN(body, {"layer1": "0", "layer2": "1"}, [64, 128], 8)


def hugging_face_resnet():
    config = transformers.ResNetConfig(hidden_sizes=[16, 32], depths=[1, 1], num_labels=3)
    return transformers.ResNetForImageClassification(config)


def on_pictures(model, place, steps=STEPS):
    found = []
    for step in range(steps):
        torch.manual_seed(step)
        x = torch.randn(4, 3, 64, 64, device=place).to(memory_format=torch.channels_last)
        outputs = torch.utils._pytree.tree_leaves(model(x))
        model.zero_grad()
        sum(output.square().mean() for output in outputs).backward()
        found.append(([output.detach() for output in outputs], gradients(model)))
    return found


MODELS = {
    "efficientnet": functools.partial(timm.create_model, "test_efficientnet", drop_path_rate=0.2),
    "vit": functools.partial(timm.create_model, "test_vit", img_size=64, attn_drop_rate=0.1),
    "detection": detection_backbone,
    "hugging_face": hugging_face_resnet,
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name, place):
    assert replays(assert_same(on_pictures, place, MODELS[name], 1e-4)) == STEPS - 3


@pytest.mark.cuda
def test_a_model_that_copies_from_the_host():
    make = functools.partial(timm.create_model, "edgenext_xx_small")
    with pytest.warns(UserWarning, match="copies from the host in forward at edgenext.py"):
        model = assert_same(functools.partial(on_pictures, steps=16), "cuda", make, 1e-4)
    assert replays(model.stages[0]) and replays(model.stages[2]) and not replays(model)


def test_a_gradient_scaler(place):
    def loop(model, place):
        optimizer = torch_ext.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler(place, 2.0**20)
        for step in range(12):
            with torch.autocast(place, torch.float16):
                loss = model(images(place, step)).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    assert replays(assert_same(loop, place)) == 9


@pytest.mark.parametrize("as_views", [False, True])
def test_distributed_data_parallel(as_views, place, tmp_path):
    def loop(model, place):
        options = {"find_unused_parameters": True, "gradient_as_bucket_view": as_views}
        steps = train(torch.nn.parallel.DistributedDataParallel(model, **options), place)
        return [output for output, _ in steps]

    backend, store = "nccl" if place == "cuda" else "gloo", f"file://{tmp_path}/store"
    torch.distributed.init_process_group(backend, store, rank=0, world_size=1)
    try:
        assert replays(assert_same(loop, place)) == STEPS - 3
    finally:
        torch.distributed.destroy_process_group()


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        loss = self(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def test_lightning(place):
    def loop(model, place):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator=place, devices=1, max_epochs=1, **quiet)
        batches = [images("cpu", step) for step in range(10)]
        trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))

    assert replays(assert_same(loop, place, Task)) >= 5


def test_the_hugging_face_trainer(place, tmp_path):
    def loop(model, place):
        data = [{"pixel_values": torch.randn(3, 32, 32), "labels": n % 3} for n in range(40)]
        options = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "save_strategy": "no"}
        options |= {"use_cpu": place == "cpu", "bf16": place == "cuda", "report_to": []}
        arguments = transformers.TrainingArguments(tmp_path, **options)
        return transformers.Trainer(model, arguments, train_dataset=data).train().training_loss

    assert replays(assert_same(loop, place, hugging_face_resnet, 1e-4)) >= 5
