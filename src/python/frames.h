#pragma once

// Reads a thread's Python frames without touching a reference count. This is C because CPython's
// internal headers are.

#include <Python.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CheckedFrame {
  PyCodeObject* code;
  Py_ssize_t offset;  // In bytes.
};

// Copies memory that may not be mapped. Returns `copy`, or null on failure.
void* checked_read(void* address, void* copy, size_t size);

// Whether checked_walk_frames needs the GIL on this version of Python. In a free-threaded build a
// frame points into its thread's copy of the code, through a table that other threads replace.
#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x03100000 && !defined(Py_GIL_DISABLED)
#define CHECKED_WALK_NEEDS_GIL 0
#else
#define CHECKED_WALK_NEEDS_GIL 1
#endif

// Fills `frames`, innermost first, and returns how many there are. The thread must be unable to
// change them: it is the caller, or the caller holds the GIL.
int checked_walk_frames(PyThreadState* thread, struct CheckedFrame* frames, int most);

// The same for a thread that may be running. It cannot crash, but the frames may be nonsense.
int checked_peek_frames(PyThreadState* thread, struct CheckedFrame* frames, int most);

// The first argument of the calling thread's frame at this depth; null where that is not read.
PyObject* checked_first_argument(PyThreadState* thread, int depth);

// -1 for a frame that Python itself would not show.
int checked_frame_line(const struct CheckedFrame* frame);

#ifdef __cplusplus
}
#endif
