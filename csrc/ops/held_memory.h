// Keeps the memory of tensors alive, whatever becomes of them and of their storages.
//
// Holding a storage is not enough: `share_memory_` and `resize_` give it other memory, and free
// the old. So while it is held, the storage only borrows its memory from an owner that the holders
// share. The last holder hands the ownership back, which leaves the storage as it was.
#pragma once

#include "ops/checks.h"

namespace cpuops {

class HeldMemory {
 public:
  HeldMemory() = default;
  HeldMemory(const HeldMemory&) = delete;
  ~HeldMemory();

  void hold(const Tensor& tensor);

  bool holds_only(at::TensorList tensors) const;
  // Whether a storage has other memory by now, so that what is written to the held one is lost.
  bool has_moved() const;
  // Whether memory is gone. Only shared memory can be, if it was moved to another kind of it.
  bool is_lost() const;

 private:
  struct Owner : c10::intrusive_ptr_target {
    c10::DataPtr data;
    int64_t holders = 0;
  };
  struct Held {
    c10::Storage storage;
    const void* data;
    c10::intrusive_ptr<Owner> owner;  // null for shared memory
  };

  static void end_loan(void* owner);

  std::vector<Held> held_;
};

}  // namespace cpuops
