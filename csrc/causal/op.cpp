#include "causal/problem.h"
#include "common/host/tensor.h"
#include "common/partial_sums.h"

namespace torch_ext::causal {
namespace {

using torch::headeronly::ScalarType;

// Keeps the kernels' arithmetic on positions within 32 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 29;

void expect_dimensions(const Argument& argument, int count, const char* shape) {
  if (argument.dim() != count || std::ranges::max(argument.sizes) >= kSizeLimit) {
    fail(argument.op, "expected ", argument.name, " of shape ", shape, ", each below 2^29, got ",
         Listed{argument.sizes});
  }
}

// Returns its width.
int expect_filter(const Argument& weight, const Argument& bias, const Argument& x) {
  weight.expect_device_of(x), bias.expect_device_of(x).expect_sizes({x.sizes[1]});
  if (weight.dim() != 2 || weight.sizes[0] != x.sizes[1] || weight.sizes[1] < 1 ||
      weight.sizes[1] >= kSizeLimit) {
    fail(x.op, "expected weight of shape [", x.sizes[1],
         ", width], with a width from 1 to 2^29, got ", Listed{weight.sizes});
  }
  return weight.sizes[1];
}

Indices indices_of(const Argument& argument, const OptionalTensor& tensor, const Argument& x,
                   const Ints& sizes) {
  if (!argument.expect_device_of(x).expect_sizes(sizes)) return {};
  const bool is_wide = tensor->scalar_type() == ScalarType::Long;
  if (!is_wide) argument.expect_dtype(ScalarType::Int);
  return {argument.data, is_wide, argument.strides[0], argument.strides.back()};
}

Tensor allocate_sequences(const Argument& like, const Ints& sizes, bool channels_last) {
  return like.allocate(sizes, dense_strides(sizes, channels_last), like.dtype());
}

// Checks the arguments that forward and backward share.
class Call {
 public:
  static constexpr const char* kOp = "causal_conv1d_fn";

  const Argument x, weight, bias, seq_idx, states;
  Problem p;

  Call(const Tensor& x_tensor, const Tensor& weight_tensor, const OptionalTensor& bias_tensor,
       const OptionalTensor& seq_tensor, const OptionalTensor& states_tensor, bool has_silu)
      : x(kOp, "x", x_tensor),
        weight(kOp, "weight", weight_tensor),
        bias(kOp, "bias", bias_tensor),
        seq_idx(kOp, "seq_idx", seq_tensor),
        states(kOp, "initial_states", states_tensor) {
    expect_dimensions(x, 3, "[batch, dim, seqlen]");
    p.dtype = x.dtype(), p.has_silu = has_silu, p.width = expect_filter(weight, bias, x);
    p.batch = x.sizes[0], p.channels = x.sizes[1], p.length = p.outputs = x.sizes[2];
    p.input = x.view();
    p.weight = weight.expect_parameter_of(x).view(), p.bias = bias.expect_parameter_of(x).view();
    p.states = states.expect_like(x).expect_sizes({p.batch, p.channels, p.width - 1}).view();
    p.sequences = indices_of(seq_idx, seq_tensor, x, {p.batch, p.length});
  }

  void launch(const Device& device) {
    constexpr const char* kNames[] = {"general", "along_channels", "along_tokens"};
    last_kernel = kNames[p.plan.kernel];
    OptionalTensor workspace;
    if (const int64_t bytes = workspace_bytes(p)) {
      p.workspace = workspace.emplace(x.allocate_bytes(bytes)).data_ptr();
    }
    run(p, device);
  }
};

Tensor forward(Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor seq_idx,
               OptionalTensor states, bool has_silu) {
  Call call(x, weight, bias, seq_idx, states, has_silu);
  const Tensor output = allocate_sequences(call.x, call.x.sizes, call.x.is_channels_last());
  call.p.result = Argument(Call::kOp, "output", output).view();
  const DeviceScope device(call.x);
  call.p.plan = make_plan(call.p, device.limits);
  call.launch(device);
  return output;
}

// Writes the gradient of x if it is given a place. Returns those of the weight, the bias and the
// states, or else empty tensors: compilers take no optional result beside a mutation.
std::tuple<Tensor, Tensor, Tensor> backward(Tensor x, Tensor weight, OptionalTensor bias,
                                            OptionalTensor seq_idx, OptionalTensor states,
                                            bool has_silu, Tensor grad_output,
                                            OptionalTensor grad_input, bool needs_parameters,
                                            bool needs_states) {
  Call call(x, weight, bias, seq_idx, states, has_silu);
  Problem& p = call.p;
  const Argument gradient(Call::kOp, "dout", grad_output), dx(Call::kOp, "dx", grad_input);
  p.backward = true, p.gradient = gradient.expect_like(call.x).expect_sizes(call.x.sizes).view();
  p.result = dx.expect_like(call.x).expect_sizes(call.x.sizes).view();
  expect_separate({&dx},
                  {&call.x, &call.weight, &call.bias, &call.seq_idx, &call.states, &gradient});
  const DeviceScope device(call.x);

  // Autograd may hand over a gradient in the other layout. One copy costs less than a slow kernel.
  if (gradient.is_channels_last() != call.x.is_channels_last()) {
    grad_output = in_format(gradient, grad_output, call.x.is_channels_last());
    p.gradient = Argument(Call::kOp, "dout", grad_output).view();
  }
  p.plan = make_plan(p, device.limits);

  const auto gradient_of = [&](const Argument& argument, bool is_needed, View& view) {
    if (!argument || !is_needed) return call.x.allocate_bytes(0);
    const Tensor result = allocate_sequences(argument, argument.sizes, false);
    view = Argument(Call::kOp, argument.name, result).view();
    return result;
  };
  PartialSumsTask sums{p.dtype, p.channels};
  auto& [of_weight, of_bias, unused] = sums.vectors;
  const std::tuple results{gradient_of(call.weight, needs_parameters, of_weight.total),
                           gradient_of(call.bias, needs_parameters, of_bias.total),
                           gradient_of(call.states, needs_states, p.grad_states)};
  OptionalTensor partials;
  if (needs_parameters) {
    const int64_t taps = int64_t(p.channels) * p.width, pitch = taps + p.channels;
    if (pitch >= kSizeLimit)
      fail(Call::kOp, "expected a weight of under 2^29 elements, got ", Listed{call.weight.sizes});
    const DType wide = accumulator_of(p.dtype);
    char* const data = static_cast<char*>(
        partials.emplace(call.x.allocate({p.partial_count(), pitch}, {pitch, 1}, wide)).data_ptr());
    p.weight_sums = {data, wide, pitch, p.width, 1};
    p.bias_sums = {data ? data + taps * size_of(wide) : nullptr, wide, pitch, 1};
    of_weight = {
        data, p.partial_count(), pitch, {of_weight.total.data, of_weight.total.dtype, 1}, p.width};
    of_bias = {p.bias_sums.data, p.partial_count(), pitch, of_bias.total};
  }
  call.launch(device);
  if (needs_parameters) add_partial_sums(sums, device);
  return results;
}

Tensor update(Tensor x_tensor, Tensor state_tensor, Tensor weight_tensor,
              OptionalTensor bias_tensor, bool has_silu, OptionalTensor positions_tensor,
              OptionalTensor rows_tensor) {
  constexpr const char* kOp = "causal_conv1d_update";
  const Argument x(kOp, "x", x_tensor), states(kOp, "conv_state", state_tensor);
  const Argument weight(kOp, "weight", weight_tensor), bias(kOp, "bias", bias_tensor);
  const Argument positions(kOp, "cache_seqlens", positions_tensor);
  const Argument rows(kOp, "conv_state_indices", rows_tensor);
  expect_dimensions(x, x.dim() == 2 ? 2 : 3, "[batch, dim] or [batch, dim, seqlen]");
  expect_dimensions(states.expect_device_of(x), 3, "[batch, dim, state_len]");
  const int batch = x.sizes[0], channels = x.sizes[1], width = expect_filter(weight, bias, x);
  states.expect_sizes({rows ? states.sizes[0] : batch, channels, states.sizes[2]});
  if (states.sizes[2] < width - 1) {
    fail(kOp, "expected conv_state to hold at least width - 1 = ", width - 1, " tokens, got shape ",
         Listed{states.sizes});
  }
  expect_separate({&states}, {&x, &weight, &bias, &positions, &rows});

  const Tensor output = allocate_sequences(x, x.sizes, x.is_channels_last());
  const DeviceScope device(x);
  last_kernel = "general";
  run(Update{has_silu, batch, channels, width, x.dim() == 2 ? 1 : int(x.sizes[2]),
             int(states.sizes[0]), int(states.sizes[2]), x.view(), weight.view(), bias.view(),
             states.view(), Argument(kOp, "output", output).view(),
             indices_of(positions, positions_tensor, x, {batch}),
             indices_of(rows, rows_tensor, x, {batch})},
      device);
  return output;
}

Tensor endings(Tensor x_tensor, Tensor bounds_tensor, int64_t state_length) {
  constexpr const char* kOp = "causal_conv1d_varlen_states";
  const Argument x(kOp, "x", x_tensor), bounds(kOp, "cu_seqlens", bounds_tensor);
  expect_dimensions(x, 2, "[total_tokens, dim]"), expect_dimensions(bounds, 1, "[batch + 1]");
  if (bounds.sizes[0] == 0) fail(kOp, "expected cu_seqlens of shape [batch + 1], got [0]");
  if (state_length < 0 || state_length >= kSizeLimit) {
    fail(kOp, "expected state_len from 0 to 2^29, got ", state_length);
  }
  const int batch = bounds.sizes[0] - 1, channels = x.sizes[1];
  const Tensor states = allocate_sequences(x, {batch, channels, state_length}, true);
  const DeviceScope device(x);
  run(Endings{batch, channels, int(state_length), x.sizes[0], x.view(),
              Argument(kOp, "states", states).view(),
              indices_of(bounds, bounds_tensor, x, bounds.sizes)},
      device);
  return states;
}

}  // namespace

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string shared =
      "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? initial_states, bool "
      "has_silu";
  library.def(("_causal_forward(" + shared + ") -> Tensor").c_str());
  library.def(("_causal_backward(" + shared +
               ", Tensor dout, Tensor(a!)? dx, bool needs_parameters, bool needs_states) "
               "-> (Tensor, Tensor, Tensor)")
                  .c_str());
  library.def(
      "_causal_update(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, bool has_silu, "
      "Tensor? cache_seqlens, Tensor? conv_state_indices) -> Tensor");
  library.def("_causal_endings(Tensor x, Tensor cu_seqlens, int state_len) -> Tensor");
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_causal_forward", TORCH_BOX(&forward));
  library.impl("_causal_backward", TORCH_BOX(&backward));
  library.impl("_causal_update", TORCH_BOX(&update));
  library.impl("_causal_endings", TORCH_BOX(&endings));
}

}  // namespace torch_ext::causal
