"""Dtypes and layouts across libraries."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

from tests.checks import message_of
from tests.layouts import channels_last
from torch_ext import dtypes
from torch_ext.dtypes import DataType, Layout, describe, library_type, numpy_type, torch_type

MEMBERS = [member for member in DataType if member is not DataType.NOT_SET]


@pytest.mark.parametrize("member", MEMBERS, ids=lambda member: member.name)
def test_converts_both_ways(member):
    tensor, array = torch.zeros(2, dtype=torch_type(member)), np.zeros(2, numpy_type(member))
    assert member.size == tensor.element_size() == array.itemsize
    for x in (tensor, tensor.dtype, array, array.dtype, array.dtype.type, array[0], member.value):
        assert library_type(x) is member
    assert describe(array) == describe(tensor)
    ones = torch.ones(2).to(tensor.dtype).view(torch.uint8)
    assert ones.numpy().tobytes() == np.ones(2).astype(array.dtype).tobytes()


def test_python_scalars_and_ml_dtypes():
    given = True, bool, 3, int, 0.5, float, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
    names = "BOOLEAN BOOLEAN INT64 INT64 DOUBLE DOUBLE BFLOAT16 FP8_E4M3"
    assert [library_type(x).name for x in given] == names.split()


@pytest.mark.cuda
def test_cupy():
    cupy = pytest.importorskip("cupy")
    for member in MEMBERS:
        assert library_type(dtypes.cupy_type(member)) is member
    array = cupy.zeros((2, 5, 6, 3), "float16").transpose(0, 3, 1, 2)
    assert describe(array) == describe(torch.from_dlpack(array))
    assert describe(array)[-2:] == (torch.device("cuda:0"), Layout.CHANNELS_LAST)


@pytest.mark.parametrize(
    "array, layout",
    [
        (torch.zeros(2, 3, 4), Layout.ROW_MAJOR),
        (torch.zeros(()), Layout.ROW_MAJOR),
        (torch.zeros(0, 3).t(), Layout.ROW_MAJOR),
        (torch.empty_strided((64, 6, 1, 1), (6, 1, 384, 1)), Layout.ROW_MAJOR),
        (np.zeros((2, 3, 4), order="F"), Layout.COLUMN_MAJOR),
        (channels_last(torch.zeros(2, 3, 4, 5)), Layout.CHANNELS_LAST),
        (np.zeros((2, 7, 3)).transpose(0, 2, 1), Layout.CHANNELS_LAST),
        (torch.zeros(4, 6)[:, ::2], Layout.STRIDED),
        (torch.zeros(3).expand(2, 3), Layout.STRIDED),
        (np.zeros(4)[::-1], Layout.STRIDED),
    ],
)
def test_layout(array, layout):
    assert describe(array).layout is layout


@given(st.lists(st.integers(1, 3), max_size=4), st.randoms())
def test_layout_agrees_with_torch(shape, random):
    tensor = torch.zeros(shape).permute(random.sample(range(len(shape)), len(shape)))
    found = describe(tensor.numpy())
    assert (found.layout is Layout.ROW_MAJOR) == tensor.is_contiguous()
    assert found.layout is describe(tensor).layout and found.shape == tensor.shape


def test_other_libraries_are_optional():
    script = (
        "import sys; sys.modules.update(numpy=None, cupy=None, ml_dtypes=None)\n"
        "import torch; from torch_ext import dtypes\n"
        "print(dtypes.describe(torch.zeros(2)).dtype.name); dtypes.numpy_type(float)"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "FLOAT\n" and "install numpy for NumPy dtypes" in run.stderr


def test_error_messages():
    calls = [
        lambda: library_type(torch.complex64),
        lambda: library_type(np.dtype(">f4")),
        lambda: torch_type(DataType.NOT_SET),
        lambda: describe([1, 2]),
        lambda: describe(torch.eye(2).to_sparse()),
        lambda: describe(np.zeros(3, "f4,u1")["f0"]),
    ]
    assert_expected_inline(
        "\n".join(map(message_of, calls)),
        """\
TypeError: torch_ext.dtypes: expected one of float16, bfloat16, float32, float64, float8_e4m3fn, float8_e5m2, int8, uint8, int32, int64, bool, got complex64
TypeError: torch_ext.dtypes: expected one of float16, bfloat16, float32, float64, float8_e4m3fn, float8_e5m2, int8, uint8, int32, int64, bool, got >f4
TypeError: torch_ext.dtypes: expected a definite data type, got NOT_SET
TypeError: torch_ext.dtypes: expected a tensor, or an array with DLPack or an array interface, got list
TypeError: torch_ext.dtypes: expected a plain strided tensor, got another kind
ValueError: torch_ext.dtypes: expected strides of whole elements, got (5,) bytes""",
    )


def test_what_cutlass_has():
    tensor, array = torch.empty(2, 3, 4, 5), np.empty((2, 3, 4, 5))
    kinds = dtypes.is_torch_tensor, dtypes.is_numpy_tensor, dtypes.is_cupy_tensor
    found = [[is_kind(one) for is_kind in kinds] for one in (tensor, array, 1.0)]
    assert found == [[True, False, False], [False, True, False], [False] * 3]
    shapes = [dtypes.get_tensor_shape(one, "CONV") for one in (tensor, array, 2)]
    assert shapes == [(2, 4, 5, 3), (2, 3, 4, 5), (1,)]
    assert dtypes.get_tensor_shape(tensor) == (2, 3, 4, 5)
    assert describe(2.5) == (DataType.DOUBLE, (), (), torch.device("cpu"), Layout.ROW_MAJOR)


def test_availability_is_found_by_importing(monkeypatch):
    assert dtypes.is_torch_available() and dtypes.is_numpy_available()
    monkeypatch.setitem(sys.modules, "numpy", None), monkeypatch.setitem(sys.modules, "cupy", None)
    assert not (dtypes.is_numpy_available() or dtypes.is_cupy_available())
    assert not dtypes.is_numpy_tensor(np.empty(1))
