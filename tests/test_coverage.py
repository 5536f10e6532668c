"""What real architectures leave to stock PyTorch, so that a lost fusion changes a snapshot."""

import torch
from expecttest import assert_expected_inline

import torch_ext
from tests.checks import stock_ops
from tests.test_models import MODELS, input_for

PRODUCTS = "conv1d", "conv2d", "linear", "matmul", "scaled_dot_product_attention"


def name_of(event):
    shapes = event.input_shapes
    is_depthwise = event.name.startswith("aten::conv") and shapes[0][1] > shapes[1][1] == 1
    return event.name.replace("conv", "depthwise_conv") if is_depthwise else event.name


def is_memory_bound(name):
    op = getattr(torch.ops.aten, name, None)
    is_view = op and any(getattr(op, overload).is_view for overload in op.overloads())
    return not (is_view or "empty" in name or name in PRODUCTS)


def row_for(name):
    model, x = torch_ext.accelerate(MODELS[name]().train()), input_for(name).float()
    model(x)  # the first call may ask stock for its strides
    with stock_ops(name_of) as left:
        model(x)
    listed = (f"{op} {count}" for op, count in sorted(left.items()) if is_memory_bound(op))
    return f"{name}: {', '.join(listed) or 'none'}"


def test_stock_operators_in_a_training_forward():
    assert_expected_inline(
        "\n".join(map(row_for, MODELS)),
        """\
mobilenetv2: add 10, bernoulli 10, div 10, dropout 1, mul 10
mobilenetv3: hardswish 1
mobilenetv4: none
efficientnet: none
tf_efficientnetv2: add 1, pad 3
convnext: none
convnextv2: none
resnet_d: none
seresnext: none
regnet: none
ghostnet: add 16, cat 32, dropout 1, relu 1
mixnet: cat 34
rexnet: add 2, cat 2, dropout 1, hardtanh 5, mul 5, sigmoid 5
mobilevit: add 18, cat 3, silu 9
torchvision_mobilenet_v2: dropout 1
torchvision_mobilenet_v3: dropout 1, hardswish 1
torchvision_mnasnet: dropout 1
torchvision_shufflenet: cat 16
torchvision_resnet: none
torchvision_densenet: cat 9, relu 1
transformers_resnet: none
transformers_mobilenet_v2: pad 35
transformers_conformer: add 12, dropout 13, gelu 11, glu 2, mul 6, pad 2""",
    )
