#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/protocol/messages.hpp"

namespace checked_nccl {

std::string encode(const Message& message);

/// Returns nothing for bytes that are not a well-formed message.
std::optional<Message> decode(std::string_view bytes);

/// The same for an Arrival, an Attendance or a Heartbeat.
template <typename Record>
std::string encodeRecord(const Record& record);
template <typename Record>
std::optional<Record> decodeRecord(std::string_view bytes);

}  // namespace checked_nccl
