"""The tables that the generic tests run. Each operator's module gives three:

CASES covers its options and kernels; TYPICAL is a few for the costlier tests; TINY is for those
that take numerical derivatives or compile.
"""

from tests.cases import (
    batch_norm,
    causal,
    depthwise,
    depthwise3d,
    glu,
    group_norm,
    layer_norm,
    max_pool,
    pool,
    response_norm,
    squeeze_excite,
)

OPERATORS = [
    depthwise,
    depthwise3d,
    glu,
    group_norm,
    batch_norm,
    pool,
    max_pool,
    squeeze_excite,
    layer_norm,
    response_norm,
    causal,
]
CASES, TYPICAL, TINY = (
    [case for operator in OPERATORS for case in getattr(operator, table)]
    for table in ("CASES", "TYPICAL", "TINY")
)
