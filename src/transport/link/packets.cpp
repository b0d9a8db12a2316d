#include "transport/link/packets.hpp"

#include <cstring>

namespace checked_nccl {

std::string packet(std::string_view payload) {
  return std::string(bytesOf(static_cast<std::uint32_t>(payload.size()))).append(payload);
}

void PacketReader::feed(std::string_view bytes) {
  if (!broken_) {
    buffer_.erase(0, consumed_).append(bytes);
    consumed_ = 0;
  }
}

std::optional<std::string_view> PacketReader::next() {
  const std::string_view rest = std::string_view(buffer_).substr(consumed_);
  std::uint32_t length = 0;
  if (rest.size() < sizeof length) {
    return std::nullopt;
  }
  std::memcpy(&length, rest.data(), sizeof length);
  broken_ = length > kLargestPacket;
  if (broken_ || rest.size() < sizeof length + length) {
    return std::nullopt;
  }
  consumed_ += sizeof length + length;
  return rest.substr(sizeof length, length);
}

}  // namespace checked_nccl
