#pragma once

// Turns Python's frames into call sites.

#include <optional>
#include <string>

#include "python/classify.hpp"
#include "python/frames.h"

namespace checked_nccl {

/// Needs the GIL.
void setMainThread(PyThreadState* main);

/// The calling thread's site. It takes the GIL only for a stack that it has not seen before.
/// `graphTask` is the backward pass that the thread is working for, or -1.
PythonSite currentSite(int graphTask);

/// The first argument of one of the calling thread's frames, or null. It must not be followed.
const void* firstArgument(int depth);

/// All the main thread's frames, read without the GIL; nothing unless it is standing still.
std::optional<Stack> peekMainThread();

/// Any string as UTF-8, with what cannot be encoded escaped. Needs no GIL.
std::string utf8(PyObject* text);

}  // namespace checked_nccl
