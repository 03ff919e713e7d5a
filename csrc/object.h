// An owned reference to a Python object, and the few calls that the warm path makes.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <utility>

namespace torch_pallas {

// Thrown when a Python exception is set. `guarded` turns it back into a null result.
struct PythonError {};

class Object {
 public:
  Object() = default;
  Object(Object&& other) noexcept : pointer_(other.release()) {}
  Object& operator=(Object&& other) noexcept {
    std::swap(pointer_, other.pointer_);
    return *this;
  }
  ~Object() { Py_XDECREF(pointer_); }

  // Takes the new reference that a CPython call returned, or throws if that call failed.
  static Object steal(PyObject* pointer) {
    if (pointer == nullptr) throw PythonError{};
    Object object;
    object.pointer_ = pointer;
    return object;
  }
  static Object borrow(PyObject* pointer) { return steal(Py_XNewRef(pointer)); }

  operator PyObject*() const { return pointer_; }
  PyObject* get() const { return pointer_; }
  PyObject* release() { return std::exchange(pointer_, nullptr); }

 private:
  PyObject* pointer_ = nullptr;
};

template <typename... Args>
Object call(PyObject* function, const Args&... args) {
  PyObject* stack[] = {nullptr, static_cast<PyObject*>(args)...};
  return Object::steal(
      PyObject_Vectorcall(function, stack + 1, sizeof...(args) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr));
}

inline Object attribute(PyObject* object, PyObject* name) { return Object::steal(PyObject_GetAttr(object, name)); }

inline Object call_method(PyObject* object, PyObject* name) {
  return Object::steal(PyObject_CallMethodNoArgs(object, name));
}

inline bool is_true(PyObject* object) {
  int truth = PyObject_IsTrue(object);
  if (truth < 0) throw PythonError{};
  return truth;
}

inline void append(PyObject* list, PyObject* item) {
  if (PyList_Append(list, item) < 0) throw PythonError{};
}

inline PyObject* interned(const char* text) { return Object::steal(PyUnicode_InternFromString(text)).release(); }

template <typename Body>
PyObject* guarded(Body body) {
  try {
    return body().release();
  } catch (const PythonError&) {
    return nullptr;
  }
}

// Both take the tuple that they were bound to, then the arguments of the call.
PyObject* call_kernel(PyObject* bound, PyObject* const* args, Py_ssize_t count);
PyObject* run_on_cpu(PyObject* bound, PyObject* tensors);

}  // namespace torch_pallas
