#include "ops/held_memory.h"

#include <libshm.h>
#include <pthread.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <mutex>

namespace cpuops {
namespace {

// Nothing is freed under it, since a deleter may wait for Python's lock.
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

struct HeldMemory::Owner {
  c10::DataPtr data;
  int64_t holders = 0;
};

void HeldMemory::end_loan(void* owner) { delete static_cast<std::shared_ptr<Owner>*>(owner); }

std::shared_ptr<HeldMemory::Owner>* HeldMemory::lender_of(const c10::DataPtr& data) {
  return data.cast_context<std::shared_ptr<Owner>>(end_loan);
}

void HeldMemory::hold(const Tensor& tensor) {
  c10::DataPtr& data = tensor.storage().mutable_data_ptr();  // which ends a copy-on-write
  Held& held = held_.emplace_back(Held{tensor.storage(), nullptr, nullptr});
  auto spare = std::make_unique<std::shared_ptr<Owner>>(std::make_shared<Owner>());
  const std::lock_guard lock(loans_mutex);
  held.data = data.get();
  if (is_shared_memory(data)) return;
  if (const auto* lender = lender_of(data)) {
    held.owner = *lender;
  } else {
    held.owner = *spare;
    held.owner->data =
        std::exchange(data, c10::DataPtr(data.get(), spare.release(), end_loan, data.device()));
  }
  ++held.owner->holders;
}

HeldMemory::~HeldMemory() {
  const std::lock_guard lock(loans_mutex);
  for (const Held& held : held_) {
    if (!held.owner || --held.owner->holders) continue;
    c10::DataPtr& data = held.storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
    const auto* lender = lender_of(data);
    if (lender && *lender == held.owner) data = std::move(held.owner->data);
  }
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
