#pragma once

#include "core/call/site.hpp"

namespace checked_nccl {

/// The calling thread's site, from its return addresses. Frames have lines where the program has
/// debug information, and else the offset into their binary in place of one.
SitePtr nativeSite();

}  // namespace checked_nccl
