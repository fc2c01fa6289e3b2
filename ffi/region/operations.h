// The operations of a region, each defined once: for the host and for the kernels.
#pragma once

#include <cmath>
#include <string_view>

namespace jcc::region {

struct Operator {
  std::string_view name;
  int arity;
  int cost;  // About how many GPU instructions it takes.
  double (*on_host)(double a, double b, double c);
  std::string_view source;  // An expression in the floats a, b and c.
  // If there is one, it takes the place of `source` where `a` is too large for that.
  std::string_view for_large = {};

  constexpr Operator OrIfLarge(std::string_view other) const {
    return {name, arity, cost, on_host, source, other};
  }
};

// Every value is a float, and a predicate is 0 or 1. jax_cudnn_conv/_region/operations.py has the
// same names.
#define JCC_OPERATOR_AS(name, arity, cost, host, device)          \
  Operator {                                                      \
    #name, arity, cost,                                           \
        []([[maybe_unused]] double a, [[maybe_unused]] double b,  \
           [[maybe_unused]] double c) -> double { return host; }, \
        #device                                                   \
  }
#define JCC_OPERATOR(name, arity, formula) JCC_OPERATOR_AS(name, arity, 1, formula, formula)
// clang-format off
inline constexpr Operator kOperators[] = {
    JCC_OPERATOR(add, 2, a + b),
    JCC_OPERATOR(sub, 2, a - b),
    JCC_OPERATOR(mul, 2, a * b),
    JCC_OPERATOR(neg, 1, -a),
    JCC_OPERATOR(sign, 1, a > 0 ? 1 : a < 0 ? -1 : a),
    JCC_OPERATOR(eq, 2, a == b),
    JCC_OPERATOR(ne, 2, a != b),
    JCC_OPERATOR(lt, 2, a < b),
    JCC_OPERATOR(le, 2, a <= b),
    JCC_OPERATOR(gt, 2, a > b),
    JCC_OPERATOR(ge, 2, a >= b),
    JCC_OPERATOR(and, 2, a != 0 && b != 0),
    JCC_OPERATOR(or, 2, a != 0 || b != 0),
    JCC_OPERATOR(not, 1, a == 0),
    JCC_OPERATOR(select_n, 3, a != 0 ? c : b),
    JCC_OPERATOR_AS(abs, 1, 1, std::abs(a), fabsf(a)),
    JCC_OPERATOR_AS(max, 2, 1, a > b || a != a ? a : b, Maximum(a, b)),
    JCC_OPERATOR_AS(min, 2, 1, a < b || a != a ? a : b, -Maximum(-a, -b)),
    JCC_OPERATOR_AS(div, 2, 4, a / b, Divide(a, b)),
    JCC_OPERATOR_AS(logistic, 1, 5, 1 / (1 + std::exp(-a)), Sigmoid(a)),
    JCC_OPERATOR_AS(rsqrt, 1, 4, 1 / std::sqrt(a), rsqrtf(a)),
    JCC_OPERATOR_AS(sqrt, 1, 12, std::sqrt(a), sqrtf(a)),
    JCC_OPERATOR_AS(exp, 1, 8, std::exp(a), expf(a)),
    JCC_OPERATOR_AS(expm1, 1, 20, std::expm1(a), expm1f(a)),
    JCC_OPERATOR_AS(log, 1, 20, std::log(a), logf(a)),
    JCC_OPERATOR_AS(log1p, 1, 28, std::log1p(a), log1pf(a)),
    JCC_OPERATOR_AS(tanh, 1, 16, std::tanh(a), tanhf(a)),
    JCC_OPERATOR_AS(erf, 1, 24, std::erf(a), erff(a)),
    JCC_OPERATOR_AS(erfc, 1, 36, std::erfc(a), erfcf(a)),
    JCC_OPERATOR_AS(sin, 1, 33, std::sin(a), Sine(a, 0)).OrIfLarge("sinf(a)"),
    JCC_OPERATOR_AS(cos, 1, 33, std::cos(a), Sine(a, 1)).OrIfLarge("cosf(a)"),
    JCC_OPERATOR_AS(pow, 2, 80, std::pow(a, b), powf(a, b)),
};

// These mix the elements of a cell or move them, and their source is a method of cells/kernels/.
// On the host, a reduction combines two of its terms.
inline constexpr Operator kCellOperators[] = {
    JCC_OPERATOR_AS(channel_sum, 1, 2, a + b, ChannelSum),
    JCC_OPERATOR_AS(channel_max, 1, 2, a > b || a != a ? a : b, ChannelMax),
    JCC_OPERATOR_AS(window_sum, 1, 2, a + b, WindowSum),
    JCC_OPERATOR_AS(window_max, 1, 1, a > b || a != a ? a : b, WindowMax),
    JCC_OPERATOR_AS(window_winner, 1, 3, a, WindowWinner),
    JCC_OPERATOR_AS(repeat, 1, 0, a, Repeat),
    JCC_OPERATOR_AS(pack, 1, 2, a, Repeat),
    JCC_OPERATOR_AS(pad, 1, 0, a, Repeat),
};
// clang-format on

}  // namespace jcc::region
