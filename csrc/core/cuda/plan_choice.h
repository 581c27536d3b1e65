// Chooses a launch plan by a linear cost model. `python -m benchmarks.tune` fits the models.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <string>
#include <tuple>

#include "core/cuda/device.h"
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
    float sum = 0;
    for (size_t i = 0; i < costs.size(); ++i) sum += costs[i] * amounts[i];
    const PlanFilter filter = plan_filter;
    if (filter && !filter(table.name, candidate.describe().c_str(), Terms::kNames, costs.data(),
                          amounts.data()))
      return;
    if (sum < cost - 1e-4f) *this = {candidate, sum};  // rounding errors must not break a tie
  }
};

// Planning takes a microsecond, so each call site keeps its thread's last plan for each of a few
// keys. `make` must depend on nothing but `key` and the device.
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

// A part of a plan's description.
inline std::string field(const char* name, int value) {
  return name + ("=" + std::to_string(value)) + " ";
}

}  // namespace torch_ops::cuda
