// Pointwise ops, copies and casts: one work-item per element.

#include "drivers/opencl/kernel_table.h"

namespace opencl {
namespace {

// `types` has a letter for each input and then for the output: T, or b for bool. In the expression,
// a, b and c are the inputs' elements, and s is the scalar if there is one.
void offer_pointwise(const char* name, const Dtypes& dtypes, std::string types,
                     const std::string& expression) {
  std::string parameters, loads;
  const auto type = [&](size_t i) { return types[i] == 'b' ? "uchar" : "T"; };
  for (size_t i = 0; i + 1 < types.size(); ++i) {
    const std::string x(1, 'a' + i);
    parameters += std::string("IN(") + type(i) + ", in_" + x + "), ";
    loads += "  const T " + x + " = AT(in_" + x + ", i);\n";
  }
  const std::string source = "KERNEL(" + parameters + "OUT(" + type(types.size() - 1) +
                             ", out), long count, SCALAR s) {\n  EACH(count);\n" + loads +
                             "  AT(out, i) = " + expression + ";\n}\n";
  Offer(name, dtypes,
        [source = "#if IS_FLOAT\n#define SCALAR T\n#else\n#define SCALAR ulong\n#endif\n" +
                  source](Call& call) {
          if (call.scalars.empty()) call.scalars.push_back({});
          const int64_t count = call.operands.back().count();
          std::vector<Argument> arguments(call.operands.begin(), call.operands.end());
          const bool is_real = call.dtype == MYDEV_FLOAT32 || call.dtype == MYDEV_FLOAT64;
          arguments.insert(arguments.end(), {count, is_real ? call.real(0) : call.integer(0)});
          call.run(source, groups_for(count), arguments);
        });
}

const Dtypes kNumbers = kFloats + kIntegers, kAll = kNumbers + kBool;

const struct {
  const char* name;
  Dtypes dtypes;
  const char *types, *expression;
} kOps[] = {
    {MYDEV_COPY, kBits, "TT", "a"},
    {"abs", kFloats, "TT", "fabs(a)"},
    {"neg", kFloats, "TT", "-a"},
    {"exp", kFloats, "TT", "exp(a)"},
    {"expm1", kFloats, "TT", "expm1(a)"},
    {"log", kFloats, "TT", "log(a)"},
    {"log1p", kFloats, "TT", "log1p(a)"},
    {"sqrt", kFloats, "TT", "sqrt(a)"},
    {"rsqrt", kFloats, "TT", "1 / sqrt(a)"},
    {"reciprocal", kFloats, "TT", "1 / a"},
    {"sin", kFloats, "TT", "sin(a)"},
    {"cos", kFloats, "TT", "cos(a)"},
    // OpenCL lets tanh stop short of 1, and gelu and mish multiply what is left by a large number.
    {"tanh", kFloats, "TT", "fabs(a) > (sizeof(T) == 4 ? 9.02f : 19.1f) ? sign(a) : tanh(a)"},
    {"erf", kFloats, "TT", "erf(a)"},
    {"floor", kFloats, "TT", "floor(a)"},
    {"ceil", kFloats, "TT", "ceil(a)"},
    {"trunc", kFloats, "TT", "trunc(a)"},
    {"sgn", kFloats, "TT", "(a > 0) - (a < 0)"},
    {"sign", kFloats, "TT", "(a > 0) - (a < 0)"},
    {"round", kFloats, "TT", "rint(a)"},
    {"relu", kFloats, "TT", "a < 0 ? 0 : a"},
    {"sigmoid", kFloats, "TT", "1 / (1 + exp(-a))"},
    {"pow.Tensor_Scalar", kFloats, "TT",
     "s == 2 ? a * a : s == 3 ? a * a * a : s == 0.5f ? sqrt(a) : s == -0.5f ? 1 / sqrt(a) : "
     "pow(a, s)"},
    {"pow.Tensor_Tensor", kFloats, "TTT", "pow(a, b)"},
    {"add.Tensor", kFloats, "TTT", "a + s * b"},
    {"sub.Tensor", kFloats, "TTT", "a - s * b"},
    {"mul.Tensor", kFloats, "TTT", "a * b"},
    {"div.Tensor", kFloats, "TTT", "a / b"},
    {"lerp.Scalar", kFloats, "TTT", "fabs(s) < 0.5f ? a + s * (b - a) : b - (b - a) * (1 - s)"},
    {"threshold_backward", kFloats, "TTT", "b <= s ? 0 : a"},
    {"sigmoid_backward", kFloats, "TTT", "a * (1 - b) * b"},
    {"tanh_backward", kFloats, "TTT", "a * (1 - b * b)"},
    {"addcmul", kFloats, "TTTT", "a + s * b * c"},
    {"addcdiv", kFloats, "TTTT", "a + s * b / c"},
    // Only unsigned integers may overflow, and s is one.
    {"abs", kIntegers, "TT", "a < 0 ? -(ulong)a : (ulong)a"},
    {"neg", kIntegers, "TT", "-(ulong)a"},
    {"add.Tensor", kIntegers, "TTT", "a + s * b"},
    {"sub.Tensor", kIntegers, "TTT", "a - s * b"},
    {"mul.Tensor", kIntegers + kBool, "TTT", "(ulong)a * b"},
    // A GPU does not trap a division by 0, nor one that overflows.
    {"fmod.Tensor", kIntegers, "TTT", "b == 0 || b == -1 ? 0 : a % b"},
    {"remainder.Tensor", kIntegers, "TTT",
     "b == 0 || b == -1 ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0)"},
    {"floor_divide", kIntegers, "TTT",
     "b == 0 || b == -1 ? -(ulong)a : a / b - (a % b != 0 && (a < 0) != (b < 0))"},
    {"bitwise_not", kIntegers + kBool, "TT", "DTYPE == BOOL ? !a : ~a"},
    {"bitwise_and.Tensor", kIntegers + kBool, "TTT", "a & b"},
    {"bitwise_or.Tensor", kIntegers + kBool, "TTT", "a | b"},
    {"bitwise_xor.Tensor", kIntegers + kBool, "TTT", "a ^ b"},
    {"maximum", kAll, "TTT", "GREATER(a, b)"},
    {"minimum", kAll, "TTT", "LESSER(a, b)"},
    {"where.self", kAll, "bTTT", "a != 0 ? b : c"},
    {"eq.Tensor", kAll, "TTb", "a == b"},
    {"ne.Tensor", kAll, "TTb", "a != b"},
    {"lt.Tensor", kAll, "TTb", "a < b"},
    {"le.Tensor", kAll, "TTb", "a <= b"},
    {"gt.Tensor", kAll, "TTb", "a > b"},
    {"ge.Tensor", kAll, "TTb", "a >= b"},
};

const bool kPointwiseOffered = [] {
  for (const auto& op : kOps) offer_pointwise(op.name, op.dtypes, op.types, op.expression);
  return true;
}();

// As on the CPU, a number becomes a half through float, and a small integer through long.
constexpr const char* kCast = R"(
KERNEL(IN(T, in), OUT(uchar, out), long count) {
  EACH(count);
  const long from = place(&in_view, i), to = place(&out_view, i);
#if DTYPE == 2
  const float x = vload_half(from, (global const half*)in);
#elif DTYPE == 3
  const float x = from_bfloat16(in[from]);
#else
  const T x = in[from];
#endif
  switch (out_view.dtype) {
    case BOOL: out[to] = x != 0; break;
    case UINT8: case INT8: out[to] = (long)x; break;
    case INT16: ((global ushort*)out)[to] = (long)x; break;
    case INT32: ((global uint*)out)[to] = (long)x; break;
    case INT64: ((global long*)out)[to] = x; break;
    case FLOAT16: vstore_half((float)x, to, (global half*)out); break;
    case BFLOAT16: ((global ushort*)out)[to] = to_bfloat16(x); break;
    case FLOAT32: ((global float*)out)[to] = x; break;
#ifdef cl_khr_fp64
    case FLOAT64: ((global double*)out)[to] = x; break;
#endif
  }
}
)";

const Offer kCastOffer(MYDEV_CAST, kAll + kHalves, [](Call& call) {
  const int64_t count = call.operands[1].count();
  call.run(kCast, groups_for(count), {call.operands[0], call.operands[1], count});
});

}  // namespace
}  // namespace opencl
