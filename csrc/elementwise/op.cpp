#include "elementwise/op.h"

#include <numeric>

#include "common/host/json.h"
#include "common/host/request.h"
#include "elementwise/problem.h"

namespace torch_ext::elementwise {
namespace {

// Keeps each digit of a piece's index within 31 bits.
constexpr int64_t kSizeLimit = int64_t{1} << 31;

// Follows the result's order in memory, and joins the dimensions that run on in all operands.
void lay_out(Problem& p, const Argument& a, const Argument& b, const Argument& result,
             const DeviceLimits& limits) {
  p.piece = limits.is_gpu() ? kGpuPieceBytes / size_of(p.widest) : kCpuPiece;
  std::vector<int> order(result.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int d) { return result.strides[d]; });
  const std::pair<Operand*, const Argument*> operands[] = {
      {&p.a, &a}, {&p.b, &b}, {&p.result, &result}};
  Ints sizes;
  for (const int d : order) {
    if (result.sizes[d] == 1) continue;
    const auto stride = [&](const auto& pair) {
      return pair.second->numel() > 1 && pair.second->sizes[d] > 1 ? pair.second->strides[d] : 0;
    };
    const int last = int(sizes.size()) - 1;
    const auto runs_on = [&](const auto& pair) {
      return stride(pair) == pair.first->strides[last] * sizes[last];
    };
    if (last >= 0 && std::ranges::all_of(operands, runs_on) &&
        sizes[last] * result.sizes[d] < kSizeLimit) {
      sizes[last] *= result.sizes[d];
      continue;
    }
    if (sizes.size() == kMostDimensions || result.sizes[d] >= kSizeLimit) {
      fail(result.op, "expected at most ", kMostDimensions, " dimensions, each under 2^31, got ",
           Listed{result.sizes});
    }
    for (const auto& pair : operands) pair.first->strides[sizes.size()] = stride(pair);
    sizes.push_back(result.sizes[d]);
  }
  if (sizes.empty()) sizes.push_back(1);
  p.dimensions = sizes.size(), p.row = sizes[0], p.pieces = 1;
  sizes[0] = ceil_div(p.row, p.piece);
  for (int d = 0; d < p.dimensions; ++d) p.digits[d] = Divisor(sizes[d]), p.pieces *= sizes[d];
}

// An int64 stands for eight flags.
Operand operand_of(const Argument& tensor) {
  using enum torch::headeronly::ScalarType;
  for (const auto& [type, storage] : {std::pair{Bool, Storage::boolean},
                                      {Char, Storage::int8},
                                      {Byte, Storage::uint8},
                                      {Long, Storage::eight_flags}}) {
    if (tensor.scalar_type() == type) return {{0, tensor.data, DType::float16}, storage};
  }
  return {{0, tensor.data, tensor.dtype()}};
}

std::string compute(const Request& request, Problem p, const Argument& a, const Argument& b,
                    const Argument& result) {
  p.result = operand_of(result), p.widest = p.result.dtype;
  const auto read = [&](const Argument& argument) {
    if (!argument) return Operand{};
    const Operand operand = operand_of(argument);
    // One number may be of any width, and on the host.
    if (argument.numel() == 1 && argument.is_on_host()) {
      return operand.storage == Storage::floats ? Operand{argument.number_beside(result)}
                                                : Operand{{double(operand.whole_number(0))}};
    }
    argument.expect_device_of(result);
    if (size_of(operand.dtype) > size_of(p.widest)) p.widest = operand.dtype;
    const auto broadcasts = [](int64_t size, int64_t whole) { return size == whole || size == 1; };
    if (argument.numel() != 1 && !std::ranges::equal(argument.sizes, result.sizes, broadcasts)) {
      argument.expect_sizes(result.sizes);
    }
    const Argument other = argument.unless_updated_as(result);
    expect_separate({&result}, {&other});
    return operand;
  };
  p.a = read(a), p.b = read(b);
  expect_separate({&result}, {});

  const DeviceScope device(result);
  if (result.numel() > 0) lay_out(p, a, b, result, request.limits_of(device));
  if (!request.only_plans()) return run(p, device), "";
  JsonObject json("pointwise");
  json.add("elements", p.piece);
  if (request.limits_of(device).is_gpu()) {
    json.add("blocks", ceil_div(p.pieces, kThreads)).add("warps", kThreads / 32);
  }
  return json.add("workspace_bytes", 0).str();
}

std::string into(const Request& request, Tensor a, OptionalTensor b, int64_t arithmetic,
                 int64_t activation, double negative_slope, double low, double high, Tensor out) {
  constexpr const char* kOp = "pointwise";
  const Problem p{Arithmetic(arithmetic), Activation::from_code(kOp, activation, negative_slope),
                  low, high};
  if (uint64_t(arithmetic) > uint64_t(Arithmetic::either) || p.reads_b() != bool(b)) {
    fail(kOp, "expected a known arithmetic and its operands, got ", arithmetic, " and ",
         1 + bool(b));
  }
  return compute(request, p, {kOp, "a", a}, {kOp, "b", b}, {kOp, "out", out});
}

constexpr const char* kActivation = "activation";

Tensor forward(Tensor input, int64_t code, double negative_slope) {
  return apply(Activation::from_code(kActivation, code, negative_slope), input, std::nullopt);
}

Tensor backward(Tensor gradient, Tensor input, int64_t code, double negative_slope) {
  return apply(Activation::from_code(kActivation, code, negative_slope), input, gradient);
}

}  // namespace

Tensor apply(const Activation& activation, const Tensor& input_tensor,
             const OptionalTensor& grad_tensor) {
  const Argument input(kActivation, "input", input_tensor);
  const Argument gradient(kActivation, "grad_output", grad_tensor);
  input.dtype(), gradient.expect_like(input).expect_sizes(input.sizes);
  Tensor tensor = input.allocate_like();
  const Argument result(kActivation, "result", tensor);
  gradient ? compute({}, {Arithmetic::gradient, activation}, gradient, input, result)
           : compute({}, {Arithmetic::copy, activation}, input, gradient, result);
  return tensor;
}

#ifndef USE_CUDA
STABLE_TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_activation_forward(Tensor input, int activation, float negative_slope) -> Tensor");
  library.def(
      "_activation_backward(Tensor grad_output, Tensor input, int activation, "
      "float negative_slope) -> Tensor");
  define_with_plan(library, "_pointwise",
                   "Tensor a, Tensor? b, int arithmetic, int activation, float negative_slope, "
                   "float low, float high, Tensor(a!) out");
}
#endif

TORCH_EXT_KERNELS(library) {
  library.impl("_activation_forward", TORCH_BOX(&forward));
  library.impl("_activation_backward", TORCH_BOX(&backward));
  WithPlan<&into>::implement(library, "_pointwise");
}

}  // namespace torch_ext::elementwise
