// Feeds arbitrary bytes to all that reads from a connection.

#include <cstdint>
#include <cstdlib>

#include "core/protocol/wire.hpp"
#include "transport/link/packets.hpp"

namespace {

void check(std::string_view payload) {
  using namespace checked_nccl;
  if (const std::optional<Message> message = decode(payload)) {
    const std::string bytes = encode(*message);
    const std::optional<Message> again = decode(bytes);
    if (!again || encode(*again) != bytes) {
      std::abort();
    }
    if (const auto* offer = std::get_if<Offer>(&*message)) {
      spell(*offer->call, p2pDifference(*offer->call, {}));
      voteFor(*offer->call, 0);
    }
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  checked_nccl::PacketReader reader;
  for (const std::string_view half : {bytes.substr(0, size / 2), bytes.substr(size / 2)}) {
    reader.feed(half);
    while (const auto payload = reader.next()) {
      check(*payload);
    }
  }
  // Most mutations break the length, and would otherwise never reach the decoder.
  check(bytes.substr(std::min(size, sizeof(std::uint32_t))));
  return 0;
}
