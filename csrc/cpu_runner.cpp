// Run an XLA executable on torch's CPU tensors, passing memory both ways through DLPack with no copy.
// The Python twin is `on_tensors` in torch_pallas/backends/cpu/handoff.py.

#include <cstdint>

#include "object.h"

namespace torch_pallas {
namespace {

enum Bound { kExecute, kDevice, kToDlpack, kPacked, kImportBuffer, kExportBuffer, kFromDlpack };
constexpr uintptr_t kAlignment = 64;
constexpr uint8_t kComplexCode = 5;

// The start of DLPack's DLManagedTensor.
struct DLTensor {
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

bool is_packed(const DLTensor& tensor) {
  uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  if (tensor.data == nullptr || address % kAlignment != 0) return false;
  int64_t expected = 1;
  for (int32_t dim = tensor.ndim - 1; dim >= 0 && tensor.strides != nullptr; --dim) {
    if (tensor.shape[dim] != 1 && tensor.strides[dim] != expected) return false;
    expected *= tensor.shape[dim];
  }
  return true;
}

Object to_jax(PyObject* bound, PyObject* tensor) {
  static PyObject* const is_neg = interned("is_neg");
  static PyObject* const is_conj = interned("is_conj");
  PyObject* to_dlpack = PyTuple_GET_ITEM(bound, kToDlpack);
  Object capsule = call(to_dlpack, tensor);
  auto* view = static_cast<DLTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  if (view == nullptr) throw PythonError{};
  // DLPack drops the bits with which torch defers a negation or a conjugation.
  if (!is_packed(*view) || is_true(call_method(tensor, is_neg)) ||
      (view->code == kComplexCode && is_true(call_method(tensor, is_conj)))) {
    capsule = call(to_dlpack, call(PyTuple_GET_ITEM(bound, kPacked), tensor));
  }
  return call(PyTuple_GET_ITEM(bound, kImportBuffer), capsule, PyTuple_GET_ITEM(bound, kDevice), Py_None);
}

Object to_torch(PyObject* bound, PyObject* shards) {
  static PyObject* const block_until_ready = interned("block_until_ready");
  Object array = call_method(Object::steal(PySequence_GetItem(shards, 0)), block_until_ready);
  return call(PyTuple_GET_ITEM(bound, kFromDlpack), call(PyTuple_GET_ITEM(bound, kExportBuffer), array));
}

Object map(Object (*function)(PyObject*, PyObject*), PyObject* bound, PyObject* sequence) {
  Object items = Object::steal(PySequence_Tuple(sequence));
  Object results = Object::steal(PyList_New(0));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(items.get()); ++i) {
    append(results, function(bound, PyTuple_GET_ITEM(items.get(), i)));
  }
  return results;
}

}  // namespace

// jaxlib releases the GIL both while it runs the executable and while we wait for a result.
PyObject* run_on_cpu(PyObject* bound, PyObject* tensors) {
  return guarded([&] {
    static PyObject* const disassemble = interned("disassemble_into_single_device_arrays");
    Object results = call(PyTuple_GET_ITEM(bound, kExecute), map(to_jax, bound, tensors));
    return map(to_torch, bound, call_method(results, disassemble));
  });
}

}  // namespace torch_pallas
