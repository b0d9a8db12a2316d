#pragma once

#include <boost/compat/function_ref.hpp>

namespace checked_nccl {

/// A borrowed callable, for parameters. Unlike std::function it never allocates.
template <typename Signature>
using FunctionRef = boost::compat::function_ref<Signature>;

}  // namespace checked_nccl
