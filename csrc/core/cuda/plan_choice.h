// Chooses a launch plan by a linear cost model. `python -m benchmarks.tune` fits the models.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <string>

#include "core/element.h"

// The body of a struct of cost terms. One value of that struct, a table, holds what a unit of each
// term costs, in percent of the kernel's time. Another holds how much of each term a plan has.
#define TORCH_OPS_COST_TERMS(...) \
  float __VA_ARGS__;              \
  static constexpr const char* kNames = #__VA_ARGS__

namespace torch_ops::cuda {

template <class Terms>
struct CostTable {
  const char* name;
  Terms costs;
};

// Sees every candidate, and returns whether it may be chosen. That is how a plan is forced.
using PlanFilter = bool (*)(const char* table, const char* plan, const char* term_names,
                            const float* costs, const float* amounts);
inline std::atomic<PlanFilter> plan_filter;

// Keeps the cheapest of the plans that it is offered, and the first of equals.
template <class Plan>
struct Cheapest {
  std::optional<Plan> plan;
  float cost = INFINITY;

  template <class Terms>
  void offer(const Plan& candidate, const CostTable<Terms>& table, const Terms& terms) {
    using Array = std::array<float, sizeof(Terms) / sizeof(float)>;
    const Array costs = bits_as<Array>(table.costs), amounts = bits_as<Array>(terms);
    const PlanFilter filter = plan_filter;
    if (filter && !filter(table.name, candidate.describe().c_str(), Terms::kNames, costs.data(),
                          amounts.data())) {
      return;
    }
    double sum = 0;  // in double, so that the order of the terms does not break ties
    for (size_t i = 0; i < costs.size(); ++i) sum += double{costs[i]} * amounts[i];
    if (float(sum) < cost) *this = {candidate, float(sum)};
  }
};

// A part of a plan's description.
inline std::string field(const char* name, int value) {
  return name + ("=" + std::to_string(value)) + " ";
}

}  // namespace torch_ops::cuda
