#pragma once

#include <optional>

namespace torch_ops::cuda {

// Keeps the cheapest of the plans that it is offered, and the first of equals.
template <class Plan>
class Cheapest {
 public:
  void offer(const Plan& plan, float cost) {
    if (plan_ && cost >= cost_) return;
    plan_ = plan;
    cost_ = cost;
  }

  std::optional<Plan> plan() const { return plan_; }

 private:
  std::optional<Plan> plan_;
  float cost_ = 0;
};

}  // namespace torch_ops::cuda
