#include "core/checks/replicas/column_sums.hpp"

#include <array>
#include <bit>

#include "core/checks/values/elements.hpp"

namespace checked_nccl {
namespace {

template <typename Word, typename T = void>
void addRows(const Rows& rows, void* wordSums, void* valueSums) {
  using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;
  constexpr auto kCount = static_cast<std::size_t>(kPrintColumns);
  Word* __restrict words = static_cast<Word*>(wordSums);
  Sum* __restrict values = static_cast<Sum*>(valueSums);
  for (std::size_t row = 0; row < rows.count; ++row) {
    const std::byte* __restrict data =
        static_cast<const std::byte*>(rows.data) + row * kCount * sizeof(Word);
    for (std::size_t column = 0; column < kCount; ++column) {
      words[column] += load<Word>(data, column);
      if constexpr (!std::is_void_v<T>) {
        values[column] += static_cast<Sum>(widen(load<T>(data, column)));
      }
    }
  }
}

}  // namespace

void addToColumnSums(const Rows& rows, void* wordSums, void* valueSums) {
  constexpr std::array kOfWords = {addRows<std::uint8_t>, addRows<std::uint16_t>,
                                   addRows<std::uint32_t>, addRows<std::uint64_t>};
  if (rows.element) {
    withTypeOf(*rows.element,
               [&]<typename T>(T) { addRows<WordOf<T>, T>(rows, wordSums, valueSums); });
  } else {
    kOfWords.at(static_cast<std::size_t>(std::countr_zero(rows.elementBytes)))(rows, wordSums,
                                                                               valueSums);
  }
}

}  // namespace checked_nccl
