#include <cstdint>
#include <cstdlib>
#include <new>

namespace checked_nccl::test {
namespace {

thread_local std::uint64_t count = 0;

}  // namespace

std::uint64_t allocations() { return count; }

}  // namespace checked_nccl::test

void* operator new(std::size_t bytes) {
  ++checked_nccl::test::count;
  void* memory = std::malloc(bytes == 0 ? 1 : bytes);
  return memory != nullptr ? memory : throw std::bad_alloc();
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
