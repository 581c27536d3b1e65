// Frees the unused part of the `kept` tensor of a norm that saves its output.
// torch_ops/_ops/norm/kept_columns.py does the same for the calls that Python serves, and explains
// the method.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <c10/core/Event.h>

#include <deque>
#include <mutex>
#include <unordered_map>

#include "native_op.h"

namespace torch_ops::eager {

inline Constant kCallsInFlight{"torch_ops._ops.norm.kept_columns:CALLS_IN_FLIGHT"};

// Returns the number of kept columns. `slots` must be on the CPU.
inline int64_t count_kept(const Tensor& slots) {
  const int32_t* first = slots.const_data_ptr<int32_t>();
  return *std::max_element(first, first + slots.numel()) + 1;
}

// Returns the first `count` columns, and at least one, because the kernels take no empty tensor.
inline Tensor used_part(const Tensor& kept, int64_t count) {
  if (count == 0) return new_empty(kept, {kept.size(0), 1}, kept.scalar_type());
  return kept.narrow(1, 0, count).contiguous();
}

// Whether `kept` may be shrunk on a GPU after it has been saved. It may not if a saved-tensor hook
// takes it as it is, or if a CUDA graph will run the call again with other weights. Needs the GIL.
inline bool may_trim_later() {
  static PyObject* is_capturing = nullptr;
  if (!is_capturing) {
    const auto cuda = pybind11::module_::import("torch.cuda");
    is_capturing = pybind11::object(cuda.attr("is_current_stream_capturing")).release().ptr();
  }
  return at::SavedTensorDefaultHooks::get_tls_state().stack.empty() &&
         !pybind11::handle(is_capturing)().cast<bool>();
}

// The latest calls on one stream, whose `kept` still has its full size. Use it without the GIL.
class Untrimmed {
 public:
  static Untrimmed& on_current_stream(const Tensor& on_gpu) {
    static std::mutex mutex;
    // It is never destroyed, because CUDA may shut down first.
    static auto& streams = *new std::unordered_map<c10::Stream, Untrimmed>;
    const c10::Stream stream = current_stream(on_gpu);
    const std::lock_guard lock(mutex);
    return streams[stream];
  }

  // Starts to copy this call's slots to the host, and shrinks the `kept` of the oldest call.
  void add(const Tensor& kept, const Tensor& slots) {
    const std::lock_guard lock(mutex_);
    Call latest{WeakTensor(kept.getIntrusivePtr()), std::move(spare_), c10::Event(at::kCUDA)};
    if (!latest.slots_on_host.defined() || latest.slots_on_host.numel() != slots.numel()) {
      latest.slots_on_host =
          at::empty(slots.sizes(), at::TensorOptions(at::kInt).pinned_memory(true));
    }
    latest.slots_on_host.copy_(slots, /*non_blocking=*/true);
    latest.copied.record(current_stream(kept));
    calls_.push_back(std::move(latest));
    if (int64_t(calls_.size()) <= *kCallsInFlight) return;

    const Call oldest = std::move(calls_.front());
    calls_.pop_front();
    spare_ = oldest.slots_on_host;
    const Tensor earlier(oldest.kept.lock());
    if (!earlier.defined()) return;
    oldest.copied.synchronize();
    earlier.set_data(used_part(earlier, count_kept(oldest.slots_on_host)));
  }

  // Keeps calls on other threads from shrinking `kept`, which a backward pass is about to read.
  void hold(const Tensor& kept) {
    const std::lock_guard lock(mutex_);
    for (Call& call : calls_) {
      if (call.kept._unsafe_get_target() == kept.unsafeGetTensorImpl()) call.kept.reset();
    }
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Call {
    WeakTensor kept;  // is freed with the autograd graph
    Tensor slots_on_host;
    c10::Event copied;
  };

  static c10::Stream current_stream(const Tensor& on_gpu) {
    return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(on_gpu.device());
  }

  std::mutex mutex_;
  std::deque<Call> calls_;
  Tensor spare_;  // pinned memory that the next call may use again
};

}  // namespace torch_ops::eager
