#include "python/frames.h"

#include <frameobject.h>
#include <sys/uio.h>
#include <unistd.h>

void* checked_read(void* address, void* copy, size_t size) {
  const struct iovec to = {copy, size};
  const struct iovec from = {address, size};
  return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == (ssize_t)size ? copy : NULL;
}

#if !CHECKED_WALK_NEEDS_GIL

#define Py_BUILD_CORE
#undef _PyGC_FINALIZED
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>

// The low bits of a frame's reference say whether it is counted.
static inline PyObject* object_of(_PyStackRef reference) {
  return (PyObject*)(reference.bits & ~(uintptr_t)3);  // NOLINT(performance-no-int-to-ptr)
}
#else
#include <internal/pycore_frame.h>

static inline PyObject* object_of(PyObject* reference) { return reference; }
#endif

// Returns `address`, or with `careful` a copy of what is there; null if that cannot be read.
static inline void* look(void* address, void* copy, size_t size, int careful) {
  return careful && address != NULL ? checked_read(address, copy, size) : address;
}

static inline _PyInterpreterFrame* innermost(PyThreadState* thread, int careful) {
#if PY_VERSION_HEX >= 0x030D0000
  (void)careful;
  return thread->current_frame;
#else
  _PyCFrame copy;
  const _PyCFrame* c_frame = look(thread->cframe, &copy, sizeof copy, careful);
  return c_frame != NULL ? c_frame->current_frame : NULL;
#endif
}

// Python puts in such a frame where C calls it. It runs no code of the program, and is not counted.
static inline int is_shim(const _PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030E0000
  return frame->owner >= FRAME_OWNED_BY_INTERPRETER;
#elif PY_VERSION_HEX >= 0x030C0000
  return frame->owner == FRAME_OWNED_BY_CSTACK;
#else
  (void)frame;
  return 0;
#endif
}

static inline int walk(PyThreadState* thread, struct CheckedFrame* frames, int most, int careful) {
  _PyInterpreterFrame* next = innermost(thread, careful);
  int count = 0;
  for (int steps = 0; count < most && steps < 2 * most; ++steps) {
    _PyInterpreterFrame copy;
    const _PyInterpreterFrame* frame = look(next, &copy, sizeof copy, careful);
    if (frame == NULL) {
      break;
    }
    next = frame->previous;
    if (is_shim(frame)) {
      continue;
    }
#if PY_VERSION_HEX >= 0x030D0000
    PyCodeObject* code = (PyCodeObject*)object_of(frame->f_executable);
    const char* instruction = (const char*)frame->instr_ptr;
#else
    PyCodeObject* code = frame->f_code;
    const char* instruction = (const char*)frame->prev_instr;
#endif
    frames[count++] = (struct CheckedFrame){code, instruction - code->co_code_adaptive};
  }
  return count;
}

__attribute__((hot)) int checked_walk_frames(PyThreadState* thread, struct CheckedFrame* frames,
                                             int most) {
  return walk(thread, frames, most, 0);
}

int checked_peek_frames(PyThreadState* thread, struct CheckedFrame* frames, int most) {
  return walk(thread, frames, most, 1);
}

PyObject* checked_first_argument(PyThreadState* thread, int depth) {
  for (const _PyInterpreterFrame* frame = innermost(thread, 0); frame != NULL;
       frame = frame->previous) {
    if (!is_shim(frame) && depth-- == 0) {
      return object_of(frame->localsplus[0]);
    }
  }
  return NULL;
}

int checked_frame_line(const struct CheckedFrame* frame) {
  const int begun = frame->offset >= 2 * (Py_ssize_t)frame->code->_co_firsttraceable;
  // `code` may be a copy, so Python gets the line table and none of the other pointers.
  PyCodeObject lines = {.ob_base = frame->code->ob_base,
                        .co_firstlineno = frame->code->co_firstlineno,
                        .co_linetable = frame->code->co_linetable};
  return begun ? PyCode_Addr2Line(&lines, (int)frame->offset) : -1;
}

#else  // Through the public interface. `offset` then holds the line.

int checked_walk_frames(PyThreadState* thread, struct CheckedFrame* frames, int most) {
  int count = 0;
  PyFrameObject* frame = PyThreadState_GetFrame(thread);
  for (; frame != NULL && count < most; ++count) {
    frames[count] = (struct CheckedFrame){PyFrame_GetCode(frame), PyFrame_GetLineNumber(frame)};
    Py_DECREF(frames[count].code);  // The running frame keeps it alive.
    Py_SETREF(frame, PyFrame_GetBack(frame));
  }
  Py_XDECREF(frame);
  return count;
}

int checked_peek_frames(PyThreadState* Py_UNUSED(thread), struct CheckedFrame* Py_UNUSED(frames),
                        int Py_UNUSED(most)) {
  return 0;
}

PyObject* checked_first_argument(PyThreadState* Py_UNUSED(thread), int Py_UNUSED(depth)) {
  return NULL;
}

int checked_frame_line(const struct CheckedFrame* frame) { return (int)frame->offset; }

#endif
