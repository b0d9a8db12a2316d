#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/protocol/messages.hpp"

namespace checked_nccl {

/// Ranks that differ in this cannot talk, and are told so when they meet.
inline constexpr std::uint32_t kProtocolVersion = 2;

std::string encode(const Message& message);

/// Returns nothing for bytes that are not a well-formed message.
std::optional<Message> decode(std::string_view bytes);

}  // namespace checked_nccl
