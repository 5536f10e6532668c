"""A file for each operator, with its nodes' methods, their inference and their lowering."""

from torch_ext.graph._operators.adamw import AdamWNodes
from torch_ext.graph._operators.batch_norm import BatchNormNodes
from torch_ext.graph._operators.convolution import ConvolutionNodes
from torch_ext.graph._operators.elementwise import ElementwiseNodes
from torch_ext.graph._operators.matmul import MatmulNodes
from torch_ext.graph._operators.pooling import PoolingNodes
from torch_ext.graph._operators.sample_norm import SampleNormNodes


class AllNodes(
    AdamWNodes,
    BatchNormNodes,
    ConvolutionNodes,
    ElementwiseNodes,
    MatmulNodes,
    PoolingNodes,
    SampleNormNodes,
):
    pass


KINDS = frozenset(name for name in dir(AllNodes) if not name.startswith("_"))
