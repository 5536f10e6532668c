"""Building, loading and describing the package."""

import enum
import functools
import inspect
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

import torch_ext
from tests.cases import TINY
from tests.checks import check
from tests.reference import plain_signature
from torch_ext import __main__ as command_line
from torch_ext import _library

ROOT = Path(__file__).parents[1]
PACKAGES = "causal_conv1d", "functional", "nn", "optim", "graph", "dtypes"
INSTRUCTION_SETS = {"baseline": "default", "avx2": "avx2", "avx512": "avx512"}


def python(*arguments, cwd=ROOT, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def surface_of(path, value):
    """A line for a name with its arguments and their defaults, and for each member that we wrote."""
    if isinstance(value, enum.EnumMeta):
        return [f"{path}: {', '.join(value.__members__)}"]
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return [path]
    lines = [f"{path}{plain_signature(value)}"]
    if isinstance(value, type) and ".graph." in path:
        for name, member in inspect.getmembers(value):
            lines += [] if name.startswith("_") else surface_of(f"  .{name}", member)
    return lines


def test_public_surface():
    names = [
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("torch_ext::")
    ]
    lines = [
        str(torch._C._get_schema(*name.partition(".")[::2]))
        for name in sorted(names)
        if "::_" not in name
    ]
    for module in (torch_ext, *(getattr(torch_ext, name) for name in PACKAGES)):
        for name in module.__all__:
            lines += surface_of(f"{module.__name__}.{name}", getattr(module, name))
    assert_expected_inline(
        "\n".join(lines),
        """\
torch_ext::adamw(Tensor[] params, Tensor[] grads, Tensor[] exp_avgs, Tensor[] exp_avg_sqs, Tensor[] steps, Tensor[] max_exp_avg_sqs, Tensor[] residuals, Tensor? tensor_lr=None, Tensor? grad_scale=None, Tensor? found_inf=None, *, float lr=0.001, float beta1=0.90000000000000002, float beta2=0.999, float eps=1e-08, float weight_decay=0.01, bool maximize=False, str formula="torch", str? compensation=None, int seed=0, float? max_grad_norm=None) -> (Tensor[] next_params, Tensor[] next_exp_avgs, Tensor[] next_exp_avg_sqs, Tensor[] next_steps, Tensor[] next_max_exp_avg_sqs, Tensor[] next_residuals)
torch_ext::adamw_(Tensor(a!)[] params, Tensor[] grads, Tensor(c!)[] exp_avgs, Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] steps, Tensor(f!)[] max_exp_avg_sqs, Tensor(g!)[] residuals, Tensor? tensor_lr=None, Tensor? grad_scale=None, Tensor? found_inf=None, *, float lr=0.001, float beta1=0.90000000000000002, float beta2=0.999, float eps=1e-08, float weight_decay=0.01, bool maximize=False, str formula="torch", str? compensation=None, int seed=0, float? max_grad_norm=None) -> ()
torch_ext::adaptive_avg_pool1d(Tensor input, int[1] output_size) -> Tensor
torch_ext::adaptive_avg_pool2d(Tensor input, SymInt[2] output_size) -> Tensor
torch_ext::adaptive_avg_pool3d(Tensor input, SymInt[3] output_size) -> Tensor
torch_ext::avg_pool1d(Tensor input, int[1] kernel_size, int[1] stride=[], int[1] padding=[0], bool ceil_mode=False, bool count_include_pad=True) -> Tensor
torch_ext::avg_pool2d(Tensor input, int[2] kernel_size, int[2] stride=[], int[2] padding=0, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor
torch_ext::avg_pool3d(Tensor input, int[3] kernel_size, int[3] stride=[], int[3] padding=0, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor
torch_ext::batch_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight=None, Tensor? bias=None, bool training=False, float momentum=0.10000000000000001, float eps=1.0000000000000001e-05, *, str? activation=None, float negative_slope=0.01, Tensor? residual=None) -> Tensor
torch_ext::causal_conv1d(Tensor input, Tensor weight, Tensor? bias=None, Tensor? seq_idx=None, Tensor? initial_states=None, *, str? activation=None) -> Tensor
torch_ext::causal_conv1d_update(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? cache_seqlens=None, Tensor? conv_state_indices=None) -> Tensor
torch_ext::causal_conv1d_varlen_states(Tensor x, Tensor cu_seqlens, int state_len) -> Tensor
torch_ext::depthwise_conv1d(Tensor input, Tensor weight, Tensor? bias=None, int[1] stride=[1], int[1] padding=[0], int[1] dilation=[1], *, str? activation=None, float negative_slope=0.01) -> Tensor
torch_ext::depthwise_conv1d.padding(Tensor input, Tensor weight, Tensor? bias=None, int[1] stride=[1], str padding="valid", int[1] dilation=[1], *, str? activation=None, float negative_slope=0.01) -> Tensor
torch_ext::depthwise_conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1, *, str? activation=None, float negative_slope=0.01) -> Tensor
torch_ext::depthwise_conv2d.padding(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, str padding="valid", int[2] dilation=1, *, str? activation=None, float negative_slope=0.01) -> Tensor
torch_ext::depthwise_conv2d_glu(Tensor input, Tensor weight, Tensor? bias=None, int[2] padding=1, *, str? input_activation=None, str? gate="silu", bool interleaved=False, float negative_slope=0.01) -> Tensor
torch_ext::depthwise_conv3d(Tensor input, Tensor weight, Tensor? bias=None, int[3] stride=1, int[3] padding=0, int[3] dilation=1, *, str? activation=None, float negative_slope=0.01) -> Tensor
torch_ext::depthwise_conv3d.padding(Tensor input, Tensor weight, Tensor? bias=None, int[3] stride=1, str padding="valid", int[3] dilation=1, *, str? activation=None, float negative_slope=0.01) -> Tensor
torch_ext::global_response_norm(Tensor input, Tensor weight, Tensor bias, float eps=9.9999999999999995e-07) -> Tensor
torch_ext::group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, *, str? activation=None, float negative_slope=0.01) -> Tensor
torch_ext::instance_norm(Tensor input, Tensor(a!)? running_mean=None, Tensor(b!)? running_var=None, Tensor? weight=None, Tensor? bias=None, bool use_input_stats=True, float momentum=0.10000000000000001, float eps=1.0000000000000001e-05, *, str? activation=None, float negative_slope=0.01) -> Tensor
torch_ext::layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, *, int? dim=None) -> Tensor
torch_ext::max_pool2d(Tensor input, int[2] kernel_size, int[2] stride=[], int[2] padding=0, int[2] dilation=1, bool ceil_mode=False) -> Tensor
torch_ext::rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None, *, int? dim=None) -> Tensor
torch_ext::squeeze_excite(Tensor input, Tensor reduce_weight, Tensor? reduce_bias, Tensor expand_weight, Tensor? expand_bias, *, str? activation="relu", str gate="sigmoid") -> Tensor
torch_ext.accelerate(model, *, cuda_graphs=False, keep_classes=False)
torch_ext.causal_conv1d
torch_ext.dtypes
torch_ext.explain(model, *inputs, **keywords)
torch_ext.functional
torch_ext.graph
torch_ext.nn
torch_ext.optim
torch_ext.revert(model)
torch_ext.causal_conv1d.causal_conv1d_fn(x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, final_states_out=None, activation=None)
torch_ext.causal_conv1d.causal_conv1d_update(x, conv_state, weight, bias=None, activation=None, cache_seqlens=None, conv_state_indices=None)
torch_ext.causal_conv1d.causal_conv1d_varlen_states(x, cu_seqlens, state_len)
torch_ext.causal_conv1d.cpp_functions
torch_ext.causal_conv1d.install()
torch_ext.functional.adamw_(params, grads, exp_avgs, exp_avg_sqs, steps, max_exp_avg_sqs=(), residuals=(), *, lr=0.001, beta1=0.9, beta2=0.999, eps=1e-08, weight_decay=0.01, maximize=False, formula='torch', compensation=None, seed=0, max_grad_norm=None, grad_scale=None, found_inf=None)
torch_ext.functional.adaptive_avg_pool1d(input, output_size, *, out=None)
torch_ext.functional.adaptive_avg_pool2d(input, output_size, *, out=None)
torch_ext.functional.adaptive_avg_pool3d(input, output_size, *, out=None)
torch_ext.functional.avg_pool1d(input, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, *, out=None)
torch_ext.functional.avg_pool2d(input, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None, *, out=None)
torch_ext.functional.avg_pool3d(input, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None, *, out=None)
torch_ext.functional.batch_norm(input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-05, *, activation=None, negative_slope=0.01, residual=None)
torch_ext.functional.depthwise_conv1d(input, weight, bias=None, stride=1, padding=0, dilation=1, *, activation=None, negative_slope=0.01, out=None)
torch_ext.functional.depthwise_conv2d(input, weight, bias=None, stride=1, padding=0, dilation=1, *, activation=None, negative_slope=0.01, out=None)
torch_ext.functional.depthwise_conv2d_glu(input, weight, bias=None, padding=1, *, input_activation=None, gate='silu', interleaved=False, negative_slope=0.01)
torch_ext.functional.depthwise_conv3d(input, weight, bias=None, stride=1, padding=0, dilation=1, *, activation=None, negative_slope=0.01, out=None)
torch_ext.functional.global_response_norm(input, weight, bias, eps=1e-06)
torch_ext.functional.group_norm(input, num_groups, weight=None, bias=None, eps=1e-05, *, activation=None, negative_slope=0.01)
torch_ext.functional.instance_norm(input, running_mean=None, running_var=None, weight=None, bias=None, use_input_stats=True, momentum=0.1, eps=1e-05, *, activation=None, negative_slope=0.01)
torch_ext.functional.layer_norm(input, normalized_shape, weight=None, bias=None, eps=1e-05, *, dim=None)
torch_ext.functional.max_pool2d(input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False)
torch_ext.functional.rms_norm(input, normalized_shape, weight=None, eps=None, *, dim=None)
torch_ext.functional.squeeze_excite(input, reduce_weight, reduce_bias, expand_weight, expand_bias, *, activation='relu', gate='sigmoid')
torch_ext.nn.AdaptiveAvgPool1d(output_size)
torch_ext.nn.AdaptiveAvgPool2d(output_size)
torch_ext.nn.AdaptiveAvgPool3d(output_size)
torch_ext.nn.AvgPool1d(kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True)
torch_ext.nn.AvgPool2d(kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None)
torch_ext.nn.AvgPool3d(kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None)
torch_ext.nn.BatchNorm1d(*args, activation=None, negative_slope=0.01, **kwargs)
torch_ext.nn.BatchNorm2d(*args, activation=None, negative_slope=0.01, **kwargs)
torch_ext.nn.BatchNorm3d(*args, activation=None, negative_slope=0.01, **kwargs)
torch_ext.nn.DepthwiseConv1d(channels, kernel_size, stride=1, padding=0, dilation=1, *, bias=True, padding_mode='zeros', multiplier=1, activation=None, negative_slope=0.01, device=None, dtype=None)
torch_ext.nn.DepthwiseConv2d(channels, kernel_size, stride=1, padding=0, dilation=1, *, bias=True, padding_mode='zeros', multiplier=1, activation=None, negative_slope=0.01, device=None, dtype=None)
torch_ext.nn.DepthwiseConv2dGLU(channels, kernel_size=3, padding=1, *, bias=True, input_activation=None, gate='silu', interleaved=False, negative_slope=0.01, device=None, dtype=None)
torch_ext.nn.DepthwiseConv3d(channels, kernel_size, stride=1, padding=0, dilation=1, *, bias=True, padding_mode='zeros', multiplier=1, activation=None, negative_slope=0.01, device=None, dtype=None)
torch_ext.nn.GlobalResponseNorm(channels, eps=1e-06, *, device=None, dtype=None)
torch_ext.nn.GroupNorm(*args, activation=None, negative_slope=0.01, **kwargs)
torch_ext.nn.InstanceNorm1d(*args, activation=None, negative_slope=0.01, **kwargs)
torch_ext.nn.InstanceNorm2d(*args, activation=None, negative_slope=0.01, **kwargs)
torch_ext.nn.InstanceNorm3d(*args, activation=None, negative_slope=0.01, **kwargs)
torch_ext.nn.LayerNorm(normalized_shape, eps=1e-05, elementwise_affine=True, bias=True, device=None, dtype=None, *, dim=None)
torch_ext.nn.MaxPool2d(kernel_size, stride=None, padding=0, dilation=1, return_indices=False, ceil_mode=False)
torch_ext.nn.RMSNorm(normalized_shape, eps=None, elementwise_affine=True, device=None, dtype=None, *, dim=None)
torch_ext.nn.SqueezeExcite(channels, reduced_channels, *, bias=True, activation='relu', gate='sigmoid', device=None, dtype=None)
torch_ext.nn.SyncBatchNorm(*args, activation=None, negative_slope=0.01, **kwargs)
torch_ext.optim.AdamW(params, lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, amsgrad=False, *, maximize=False, foreach=None, capturable=False, differentiable=False, fused=None, max_grad_norm=None, compensation=None, state_dtype=None, seed=None)
torch_ext.optim.TransformersAdamW(params, lr=0.001, betas=(0.9, 0.999), eps=1e-06, weight_decay=0.0, correct_bias=True, no_deprecation_warning=False, *, max_grad_norm=None, compensation=None, state_dtype=None, seed=None, fused=None)
torch_ext.graph.Graph(*, handle=None, inputs=None, outputs=None, heuristics=None, workspace_alloc=True, **keywords)
  .set_io_tuples(self, inputs, outputs)
torch_ext.graph.GraphNotSupportedError
torch_ext.graph.Handle()
torch_ext.graph.Plan(steps, fuses, choice)
torch_ext.graph.backend_version()
torch_ext.graph.backend_version_string()
torch_ext.graph.build_plan_policy: HEURISTICS_CHOICE, ALL
torch_ext.graph.convolution_mode: CROSS_CORRELATION, CONVOLUTION
torch_ext.graph.create_handle()
torch_ext.graph.create_kernel_cache()
torch_ext.graph.cudnnGraphNotSupportedError
torch_ext.graph.data_type: NOT_SET, HALF, BFLOAT16, FLOAT, DOUBLE, FP8_E4M3, FP8_E5M2, INT8, UINT8, INT32, INT64, BOOLEAN
torch_ext.graph.destroy_handle(handle)
torch_ext.graph.get_stream(handle)
torch_ext.graph.graph(handle, name='cudnn_graph', io_data_type=<DataType.HALF: 'float16'>, intermediate_data_type=<DataType.FLOAT: 'float32'>, compute_data_type=<DataType.FLOAT: 'float32'>)
torch_ext.graph.graph_cache(key_fn, maxsize=256)
torch_ext.graph.heur_mode: A, B, FALLBACK
torch_ext.graph.jit(heur_modes=<heur_mode.A: 1>, **_)
torch_ext.graph.norm_forward_phase: NOT_SET, INFERENCE, TRAINING
torch_ext.graph.ops
torch_ext.graph.pygraph(name='', io_data_type=<DataType.NOT_SET: 'not_set'>, intermediate_data_type=<DataType.NOT_SET: 'not_set'>, compute_data_type=<DataType.NOT_SET: 'not_set'>, handle=None, sm_count=None, *, kernel_cache=None, device=None)
  .adalayernorm(self, norm_forward_phase, input, scale, bias=None, epsilon=1e-05, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .adalayernorm_backward(self, grad, input, scale, mean, inv_variance, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .adamw(self, params, grads, exp_avgs, exp_avg_sqs, is_transformeradamw=False, *, max_exp_avg_sqs=None, step=None, lr=0.001, betas=(0.9, 0.999), beta1=None, beta2=None, eps=None, weight_decay=None, correct_bias=True, maximize=False, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .add(self, a, b, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .autotune(self)
  .avg_pool(self, input, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .batchnorm(self, input, scale, bias, in_running_mean=None, in_running_var=None, epsilon=1e-05, momentum=0.1, peer_stats=(), compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .batchnorm_backward(self, grad, input, scale, mean, inv_variance, peer_stats=(), compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .batchnorm_inference(self, input, mean, inv_variance, scale, bias, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .bias(self, input, bias, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .build(self, heuristics=None, handle=None)
  .build_operation_graph(self, handle=None)
  .build_plan_at_index(self, index)
  .build_plans(self, policy=<build_plan_policy.ALL: 2>)
  .check_support(self)
  .cmp_eq(self, input, comparison, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .cmp_ge(self, input, comparison, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .cmp_gt(self, input, comparison, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .cmp_le(self, input, comparison, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .cmp_lt(self, input, comparison, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .cmp_neq(self, input, comparison, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .conv_dgrad(self, loss, filter, padding=0, stride=1, dilation=1, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='', *, pre_padding=None, post_padding=None, convolution_mode=<convolution_mode.CROSS_CORRELATION: 1>)
  .conv_fprop(self, image, weight, padding=0, stride=1, dilation=1, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='', *, pre_padding=None, post_padding=None, convolution_mode=<convolution_mode.CROSS_CORRELATION: 1>)
  .conv_wgrad(self, image, loss, padding=0, stride=1, dilation=1, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='', *, pre_padding=None, post_padding=None, convolution_mode=<convolution_mode.CROSS_CORRELATION: 1>)
  .create_execution_plans(self, heuristics=(<heur_mode.A: 1>,))
  .deserialize(self, *arguments)
  .div(self, a, b, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .exec(self, variant_pack=None, workspace=None, handle=None, *, index=None, tensor_to_device_buffer=None)
  .execute(self, variant_pack=None, workspace=None, handle=None, *, index=None, tensor_to_device_buffer=None)
  .execute_plan_at_index(self, variant_pack=None, workspace=None, index=0, handle=None, *, tensor_to_device_buffer=None)
  .find_tensor(self, name_or_uid)
  .gelu(self, input, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .gelu_backward(self, loss, input, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .genstats(self, input, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .get_compute_data_type(self)
  .get_execution_plan_count(self)
  .get_intermediate_data_type(self)
  .get_io_data_type(self)
  .get_name(self)
  .get_plan_name_at_index(self, index)
  .get_workspace_size(self)
  .get_workspace_size_plan_at_index(self, index)
  .hardswish(self, input, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .hardswish_backward(self, loss, input, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .identity(self, input, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .instancenorm(self, norm_forward_phase, input, scale, bias=None, epsilon=1e-05, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .instancenorm_backward(self, grad, input, scale, mean, inv_variance, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .layernorm(self, norm_forward_phase, input, scale, bias=None, epsilon=1e-05, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .layernorm_backward(self, grad, input, scale, mean, inv_variance, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .leaky_relu(self, input, negative_slope=0.01, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .leaky_relu_backward(self, loss, input, negative_slope=0.01, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .logical_and(self, a, b, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .logical_not(self, input, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .logical_or(self, a, b, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .matmul(self, A, B, compute_data_type=<DataType.NOT_SET: 'not_set'>, padding=0.0, name='')
  .max(self, input0, input1, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .min(self, input0, input1, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .mul(self, a, b, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .plan
  .plans
  .relu(self, input, negative_slope=None, lower_clip=None, upper_clip=None, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .relu_backward(self, loss, input, negative_slope=None, lower_clip=None, upper_clip=None, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .rmsnorm(self, norm_forward_phase, input, scale, bias=None, epsilon=1e-05, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .rmsnorm_backward(self, grad, input, scale, inv_variance, has_dbias=False, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .scale(self, input, scale, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .select_plan(self, index)
  .serialize(self)
  .set_compute_data_type(self, data_type)
  .set_intermediate_data_type(self, data_type)
  .set_io_data_type(self, data_type)
  .set_name(self, name)
  .sub(self, a, b, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .swish(self, input, swish_beta=None, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .swish_backward(self, loss, input, swish_beta=None, compute_data_type=<DataType.NOT_SET: 'not_set'>, name='')
  .tensor(self, dim, stride=None, data_type=<DataType.NOT_SET: 'not_set'>, is_virtual=False, is_pass_by_value=False, ragged_offset=None, reordering_type=None, name='', uid=None)
  .tensor_like(self, template, name='')
  .validate(self)
torch_ext.graph.set_stream(handle, stream)
torch_ext.graph.tensor()
  .clear_uid(self)
  .get_data_type(self)
  .get_dim(self)
  .get_is_pass_by_value(self)
  .get_is_virtual(self)
  .get_name(self)
  .get_output(self)
  .get_stride(self)
  .get_uid(self)
  .get_value(self)
  .set_data_type(self, data_type)
  .set_dim(self, dim)
  .set_is_pass_by_value(self, is_by_value)
  .set_is_virtual(self, is_virtual)
  .set_name(self, name)
  .set_output(self, is_output=True)
  .set_stride(self, stride)
  .set_uid(self, uid)
  .set_value(self, value)
torch_ext.dtypes.DataType: NOT_SET, HALF, BFLOAT16, FLOAT, DOUBLE, FP8_E4M3, FP8_E5M2, INT8, UINT8, INT32, INT64, BOOLEAN
torch_ext.dtypes.Description(dtype, shape, strides, device, layout)
torch_ext.dtypes.Layout: ROW_MAJOR, CHANNELS_LAST, COLUMN_MAJOR, STRIDED
torch_ext.dtypes.cupy_type(x)
torch_ext.dtypes.describe(array)
torch_ext.dtypes.get_tensor_shape(array, op='GEMM')
torch_ext.dtypes.is_cupy_available()
torch_ext.dtypes.is_cupy_tensor(x)
torch_ext.dtypes.is_numpy_available()
torch_ext.dtypes.is_numpy_tensor(x)
torch_ext.dtypes.is_torch_available()
torch_ext.dtypes.is_torch_tensor(x)
torch_ext.dtypes.library_type(x)
torch_ext.dtypes.numpy_type(x)
torch_ext.dtypes.torch_type(x)""",
    )


def test_info():
    run = python("-m", "torch_ext", "info")
    assert run.returncode == 0, run.stderr
    for fact in (torch.__version__, _library.INSTRUCTION_SET, "CUDA library", "GPU architectures"):
        assert fact in run.stdout


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_other_instruction_sets(name):
    order = list(INSTRUCTION_SETS)
    if order.index(name) >= order.index(_library.INSTRUCTION_SET):
        pytest.skip(
            "the other tests run it" if name == _library.INSTRUCTION_SET else f"needs {name}"
        )
    if name not in _library.BUILD_INFO["instruction_sets"]:
        pytest.skip("needs a build with TORCH_EXT_BUILD=all")
    script = (
        "import sys, pytest, torch_ext\n"
        f"assert torch_ext._library.INSTRUCTION_SET == {name!r}\n"
        "sys.exit(pytest.main(['-xq', '-m', 'not cuda', 'tests/test_values.py::test_values']))"
    )
    run = python("-c", script, ATEN_CPU_CAPABILITY=INSTRUCTION_SETS[name])
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("library", ["_cpu_*", "_cuda"])
def test_a_broken_library_gives_the_loaders_message_and_the_fix(library, tmp_path):
    if library == "_cuda" and _library.CUDA_LIBRARY_PROBLEM:
        pytest.skip("needs the CUDA library")
    shutil.copytree(ROOT / "torch_ext", tmp_path / "torch_ext")
    for path in tmp_path.glob(f"torch_ext/{library}.abi3.so"):
        path.write_bytes(b"not a library")
    run = python("-m", "torch_ext", "info", cwd=tmp_path)
    report = run.stdout if library == "_cuda" else run.stderr
    assert "file too short" in report and "pip install" in report


@pytest.mark.cuda
def test_an_uncovered_gpu_runs_stock_with_one_warning(monkeypatch):
    monkeypatch.setattr(_library, "gpu_problem", lambda index: "Rebuild it.")
    _library._covers_gpu.cache_clear()
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        ):
            warnings.simplefilter("always")
            for case in TINY:
                check(case, "cuda", torch.float64)
    finally:
        _library._covers_gpu.cache_clear()
    assert sum("Rebuild it." in str(warning.message) for warning in caught) == 1
    assert not any(event.name.startswith("torch_ext::") for event in profile.events())


@pytest.mark.skipif(bool(_library.CUDA_LIBRARY_PROBLEM), reason="needs the CUDA library")
def test_an_old_driver_is_named_in_one_warning_and_by_info(monkeypatch, capsys):
    """To the CUDA runtime, a machine without a driver has one that is too old."""
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.ops.torch_ext, "_outdated_driver", lambda: 12080)
    for name, value in {"is_available": True, "device_count": 1, "get_device_name": "GPU"}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setitem(_library.BUILD_INFO, "cuda", "13.0")
    covers = functools.cache(_library._covers_gpu.__wrapped__)
    with pytest.warns(UserWarning, match="driver supports CUDA .* to 580 or later") as caught:
        assert not covers(0) and not covers(0)
    assert len(caught) == 1
    assert command_line._info(None) == 1 and "to 580 or later" in capsys.readouterr().out


def test_demo_on_a_folder_of_images(tmp_path):
    from torchvision.utils import save_image

    for index in range(10):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        save_image(torch.rand(3, 40, 50), tmp_path / str(index % 2) / f"{index}.png")
    options = ["--data", str(tmp_path), "--size", "64", "--steps", "2", "--model", "convnext_atto"]
    run = python("-m", "examples.demo", *options, CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 0, run.stderr
    (line,) = (line for line in run.stdout.splitlines() if line.startswith("last loss"))
    stock, ours = map(float, line.split()[-2:])
    assert ours == pytest.approx(stock, abs=0.01)
