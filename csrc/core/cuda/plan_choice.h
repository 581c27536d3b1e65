// Chooses a launch plan, which is the shape of a kernel launch, with a linear cost model. Each
// candidate plan has some amount of each cost term, such as padding or idle threads, and a table
// gives the cost of one unit of each term. `python -m benchmarks.tune` fits the tables.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <string>
#include <tuple>

#include "core/cuda/device.h"
#include "core/element.h"

// Declares the members of a struct of cost terms: a float for each term, and a string of their
// names for the tuner. The struct has two uses. In a CostTable, it holds the cost of one unit of
// each term, in percent of the kernel's time. For a plan, it holds the amount of each term.
#define TORCH_OPS_COST_TERMS(...) \
  float __VA_ARGS__;              \
  static constexpr const char* kNames = #__VA_ARGS__

namespace torch_ops::cuda {

template <class Terms>
struct CostTable {
  const char* name;
  Terms costs;
};

// If a filter is set, it is called for every candidate and returns whether that one may be chosen.
// The tuner and the tests use it to list plans and to force one (see benchmarks/plans.py).
using PlanFilter = bool (*)(const char* table, const char* plan, const char* term_names,
                            const float* costs, const float* amounts);
inline std::atomic<PlanFilter> plan_filter;

// Keeps the cheapest of the plans that it is offered. If several cost the same, the first one wins.
template <class Plan>
struct Cheapest {
  std::optional<Plan> plan;
  float cost = INFINITY;

  template <class Terms>
  void offer(const Plan& candidate, const CostTable<Terms>& table, const Terms& terms) {
    using Array = std::array<float, sizeof(Terms) / sizeof(float)>;
    const Array costs = bits_as<Array>(table.costs), amounts = bits_as<Array>(terms);
    float sum = 0;
    for (size_t i = 0; i < costs.size(); ++i) sum += costs[i] * amounts[i];
    const PlanFilter filter = plan_filter;
    if (filter && !filter(table.name, candidate.describe().c_str(), Terms::kNames, costs.data(),
                          amounts.data()))
      return;
    if (sum < cost - 1e-4f) *this = {candidate, sum};  // rounding errors must not break a tie
  }
};

// Returns `make()`, from a small cache if possible, because planning takes about a microsecond.
// Each call site has its own cache in each host thread. The result of `make` must depend on nothing
// but `key` and the device.
template <class Make>
auto memoized(int64_t key, const Device& device, Make make) {
  thread_local std::tuple<int64_t, Device, decltype(make())> slots[13];
  if (plan_filter) return make();
  auto& [known_key, known_device, plan] = slots[key % std::size(slots)];
  if (known_key != key || memcmp(&known_device, &device, sizeof(Device)) != 0) {
    std::tie(known_key, known_device, plan) = std::tuple(key, device, make());
  }
  return plan;
}

// Formats one field of a plan's description, such as "lanes=32 ".
inline std::string field(const char* name, int value) {
  return name + ("=" + std::to_string(value)) + " ";
}

}  // namespace torch_ops::cuda
