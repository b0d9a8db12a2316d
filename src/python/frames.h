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

// Whether checked_walk_frames needs the GIL on this version of Python.
int checked_walk_needs_gil(void);

// Fills `frames`, innermost first, and returns how many there are. The thread must be unable to
// change them: it is the caller, or the caller holds the GIL.
int checked_walk_frames(PyThreadState* thread, struct CheckedFrame* frames, int most);

// The same for a thread that may be running. It cannot crash, but the frames may be nonsense.
int checked_peek_frames(PyThreadState* thread, struct CheckedFrame* frames, int most);

// -1 for a frame that Python itself would not show.
int checked_frame_line(const struct CheckedFrame* frame);

#ifdef __cplusplus
}
#endif
