#include "ops/held_memory.h"

#include <libshm.h>
#include <pthread.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <mutex>

namespace cpuops {
namespace {

// No tensor's memory is freed under it, since a deleter may wait for Python's lock.
std::mutex loans_mutex;
[[maybe_unused]] const int loans_fork_hook = pthread_atfork(
    [] { loans_mutex.lock(); }, [] { loans_mutex.unlock(); }, [] { loans_mutex.unlock(); });

// torch knows shared memory by its deleter. With another one, it would share a copy instead.
bool is_shared_memory(const c10::DataPtr& data) {
  return at::MapAllocator::fromDataPtr(data) || THManagedMapAllocator::fromDataPtr(data);
}

struct BoundMemory : torch::CustomClassHolder {
  explicit BoundMemory(const std::vector<Tensor>& tensors) {
    for (const Tensor& tensor : tensors) memory.hold(tensor);
  }

  HeldMemory memory;
};

}  // namespace

void HeldMemory::end_loan(void* owner) {
  c10::raw::intrusive_ptr::decref(static_cast<Owner*>(owner));
}

void HeldMemory::hold(const Tensor& tensor) {
  c10::DataPtr& data = tensor.storage().mutable_data_ptr();  // which ends a copy-on-write
  Held& held = held_.emplace_back(Held{tensor.storage(), nullptr, c10::make_intrusive<Owner>()});
  const std::lock_guard lock(loans_mutex);
  held.data = data.get();
  if (is_shared_memory(data)) return held.owner.reset();
  if (Owner* const lender = data.cast_context<Owner>(end_loan)) {
    held.owner = c10::intrusive_ptr<Owner>::reclaim_copy(lender);
  } else {
    c10::DataPtr loan(data.get(), c10::intrusive_ptr(held.owner).release(), end_loan,
                      data.device());
    held.owner->data = std::exchange(data, std::move(loan));
  }
  ++held.owner->holders;
}

HeldMemory::~HeldMemory() {
  const std::lock_guard lock(loans_mutex);
  for (const Held& held : held_) {
    if (!held.owner || --held.owner->holders) continue;
    c10::DataPtr& data = held.storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
    if (data.get_context() == held.owner.get()) data = std::move(held.owner->data);
  }
}

bool HeldMemory::holds_only(at::TensorList tensors) const {
  return std::ranges::all_of(held_, [&](const Held& h) {
    return std::ranges::any_of(tensors,
                               [&](const Tensor& t) { return t.storage().is_alias_of(h.storage); });
  });
}

bool HeldMemory::has_moved() const {
  return std::ranges::any_of(held_, [](const Held& h) { return h.storage.data() != h.data; });
}

bool HeldMemory::is_lost() const {
  return std::ranges::any_of(held_,
                             [](const Held& h) { return !h.owner && h.storage.data() != h.data; });
}

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  m.class_<BoundMemory>("_HeldMemory").def(torch::init<std::vector<Tensor>>());
}

}  // namespace cpuops
