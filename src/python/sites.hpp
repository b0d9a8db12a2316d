#pragma once

// Turns Python's frames into call sites.

#include <optional>
#include <string>
#include <vector>

#include "core/call/site.hpp"
#include "python/frames.h"

namespace checked_nccl {

/// What a stack shows of the machinery that the call came through.
struct PythonSite {
  SitePtr site = unknownSite();
  bool inBackward = false;
  bool fromReducer = false;  ///< Straight from the autograd engine, or a built-in DDP hook.
  bool inFsdp = false;
  /// A pipeline's first messages, which only connect NCCL. In torch 2.9 they differ in dtype.
  bool warmsUp = false;
};

/// Needs the GIL. Frames under `hidden` are never the user's; nor are those under `stdlib`, unless
/// they are in its site-packages.
void configureSites(std::vector<std::string> hidden, std::string stdlib, PyThreadState* main);

/// Keeps the frames that users would recognise, and marks those of libraries.
Stack userFrames(const Stack& all);

/// The calling thread's site. It takes the GIL only for a stack that it has not seen before.
/// `graphTask` is the backward pass that the thread is working for, or -1.
PythonSite currentSite(int graphTask);

/// The main thread's stack, read without the GIL; nothing unless it is standing still.
std::optional<Stack> peekMainThread();

/// Any string as UTF-8, with what cannot be encoded escaped. Needs no GIL.
std::string utf8(PyObject* text);

}  // namespace checked_nccl
