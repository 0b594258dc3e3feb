// A tensor subclass that holds no values has a null pointer, which torch would follow.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  // The mark is the storage's, so it also covers each tensor that comes to share that.
  m.def("_refuse_pointer(Tensor tensor, str reason) -> ()",
        [](const at::Tensor& tensor, std::string reason) {
          c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
          storage->release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(reason));
        });
}
