// torch_pallas._native. It uses only the CPython API, so one build serves every version of torch and JAX.

#include "object.h"

namespace torch_pallas {
namespace {

PyMethodDef kCallKernel = {"call_kernel", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_kernel)),
                           METH_FASTCALL, nullptr};
PyMethodDef kRunOnCpu = {"run_on_cpu", run_on_cpu, METH_O, nullptr};

PyObject* make_caller(PyObject*, PyObject* bound) {
  PyObject *warm, *call_cold, *flatten_other, *plain_tensors, *observers, *ambient, *is_grad_enabled;
  if (!PyArg_ParseTuple(bound, "O!OOO!O!O!O", &PyDict_Type, &warm, &call_cold, &flatten_other, &PyTuple_Type,
                        &plain_tensors, &PyTuple_Type, &observers, &PyTuple_Type, &ambient, &is_grad_enabled)) {
    return nullptr;
  }
  return PyCFunction_New(&kCallKernel, bound);
}

PyObject* make_cpu_runner(PyObject*, PyObject* bound) {
  if (PyTuple_GET_SIZE(bound) != 7) return PyErr_Format(PyExc_TypeError, "cpu_runner takes 7 arguments");
  return PyCFunction_New(&kRunOnCpu, bound);
}

PyMethodDef kFunctions[] = {
    {"caller", make_caller, METH_VARARGS,
     "caller(warm, call_cold, flatten_other, plain_tensors, observers, ambient, is_grad_enabled)"},
    {"cpu_runner", make_cpu_runner, METH_VARARGS,
     "cpu_runner(execute, device, to_dlpack, packed, import_buffer, export_buffer, from_dlpack)"},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef kModule = {PyModuleDef_HEAD_INIT, "_native", "The warm-call path.", -1, kFunctions,
                       nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace torch_pallas

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&torch_pallas::kModule); }
