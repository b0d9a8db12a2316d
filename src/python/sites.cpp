#include "python/sites.hpp"

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <bit>
#include <boost/locale/utf.hpp>
#include <cstring>
#include <iterator>
#include <mutex>
#include <span>
#include <string_view>
#include <thread>
#include <unordered_map>
#include <utility>

#include "core/base/text.hpp"
#include "os/fork_guard.hpp"

namespace checked_nccl {
namespace {

constexpr int kMostFrames = 192;
constexpr std::size_t kMostKeptFrames = 24;
constexpr std::size_t kMostCachedSites = 4096;
constexpr const char* kEngineFunction = "_engine_run_backward";

using RawStack = std::array<CheckedFrame, kMostFrames>;
using Frames = std::span<const CheckedFrame>;

struct Configuration {
  std::vector<std::string> hidden;
  std::string stdlib;
  PyThreadState* main = nullptr;
};

Configuration& configuration() {
  static auto* const value = new Configuration;
  return *value;
}

using Gil = pybind11::gil_scoped_acquire;

std::string_view bytesOf(Frames frames) {
  return {reinterpret_cast<const char*>(frames.data()), frames.size_bytes()};
}

bool has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

bool isCompiled(const Frame& frame) {
  return frame.file.starts_with("<eval_with_key>") || has(frame.file, "/torchinductor_");
}

bool isLibrary(const Frame& frame) {
  return has(frame.file, "/site-packages/") || has(frame.file, "/dist-packages/");
}

bool isHidden(const Frame& frame) {
  const auto under = [&](const std::string& folder) { return frame.file.starts_with(folder); };
  return std::ranges::any_of(configuration().hidden, under) || frame.file.starts_with("<frozen ") ||
         (under(configuration().stdlib) && !isLibrary(frame)) || isCompiled(frame) ||
         frame.file.ends_with("/typing_extensions.py");
}

Stack resolve(Frames frames) {
  Stack stack;
  for (const CheckedFrame& frame : frames) {
    if (const int line = checked_frame_line(&frame); line > 0) {
      stack.push_back({utf8(frame.code->co_filename), line, utf8(frame.code->co_name)});
    }
  }
  return stack;
}

PythonSite classify(const Stack& all) {
  PythonSite result;
  std::string via;
  bool exempt = false;
  bool onlyPlumbing = true;
  bool beforeUser = true;
  for (const Frame& frame : all) {
    const bool inC10d = frame.file.ends_with("/distributed/distributed_c10d.py");
    beforeUser = beforeUser && isHidden(frame);
    if (frame.function == kEngineFunction && !std::exchange(result.inBackward, true)) {
      result.fromReducer = onlyPlumbing;
    }
    onlyPlumbing = onlyPlumbing && (inC10d || frame.file.ends_with("/c10d_logger.py") ||
                                    frame.file.ends_with("/ddp_comm_hooks/default_hooks.py"));
    if (beforeUser && inC10d && has(frame.function, "_object")) {
      via = frame.function;
    }
    result.inFsdp = result.inFsdp || (beforeUser && frame.file.ends_with("/_fsdp_param_group.py"));
    result.warmsUp =
        result.warmsUp || (beforeUser && frame.function.starts_with("_initialize_stage") &&
                           frame.file.ends_with("/pipelining/schedules.py"));
    // A compiled graph has one site for all its calls, and only some ranks may be running it.
    exempt = exempt || frame.file.ends_with("/distributed/algorithms/join.py") ||
             (beforeUser && isCompiled(frame));
  }
  result.site = makeSite(userFrames(all), std::move(via), exempt);
  return result;
}

/// Sites by their raw frames. An entry owns its code objects, so that their addresses stay theirs.
class SiteCache {
 public:
  PythonSite lookUp(Frames frames) {
    const std::string_view key = bytesOf(frames);
    {
      const std::scoped_lock lock(mutex_);
      if (const auto found = sites_.find(key); found != sites_.end()) {
        return found->second;
      }
    }
    const Gil gil;
    PythonSite site = classify(resolve(frames));
    std::vector<PyCodeObject*> evicted;
    {
      const std::scoped_lock lock(mutex_);
      if (sites_.size() == kMostCachedSites) {
        sites_.clear();
        evicted = std::exchange(owned_, {});
      }
      sites_.emplace(key, site);
      for (const CheckedFrame& frame : frames) {
        Py_INCREF(frame.code);
        owned_.push_back(frame.code);
      }
    }
    for (PyCodeObject* code : evicted) {
      Py_DECREF(code);
    }
    return site;
  }

 private:
  /// The keys are long lists of addresses, for which std::hash took a tenth of the checker's time.
  struct Hash {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)

    std::size_t operator()(std::string_view key) const {
      std::size_t hash = 0;
      for (std::size_t at = 0; at < key.size(); at += sizeof(CheckedFrame)) {
        CheckedFrame frame{};
        std::memcpy(&frame, key.data() + at, sizeof frame);
        hash = std::rotl(hash, 5) ^
               (std::bit_cast<std::size_t>(frame.code) + static_cast<std::size_t>(frame.offset));
      }
      return hash;
    }
  };

  std::mutex mutex_;
  std::unordered_map<std::string, PythonSite, Hash, std::equal_to<>> sites_;
  std::vector<PyCodeObject*> owned_;
};

/// The frames of the one thread that is in `backward()`; none if there are several.
std::vector<CheckedFrame> backwardCallerFrames() {
  const Gil gil;
  std::vector<CheckedFrame> found;
  RawStack raw;
  for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
       thread != nullptr; thread = PyThreadState_Next(thread)) {
    const int count = checked_walk_frames(thread, raw.data(), kMostFrames);
    if (count > 0 && PyUnicode_CompareWithASCIIString(raw[0].code->co_name, kEngineFunction) == 0) {
      if (!found.empty()) {
        return {};
      }
      found.assign(raw.begin(), raw.begin() + count);
    }
  }
  return found;
}

/// Copies of code objects that another thread may free at any moment. Only the file, the name and
/// the line table of a copy may be followed.
class CodeCopies {
 public:
  /// Points the frame at a copy of its code. Returns false if any part cannot be read.
  bool replace(CheckedFrame& frame) {
    const auto textBytes = [](const PyASCIIObject& text) {
      const auto header = text.state.ascii ? sizeof text : sizeof(PyCompactUnicodeObject);
      return text.state.compact ? header + text.length * std::size_t{text.state.kind} : 0;
    };
    const auto tableBytes = [](const PyVarObject& table) {
      return offsetof(PyBytesObject, ob_sval) + table.ob_size;
    };
    PyCodeObject*& code = frame.code;
    return copy<PyCodeObject>(code, PyCode_Type, [](auto& whole) { return sizeof whole; }) &&
           copy<PyASCIIObject>(code->co_filename, PyUnicode_Type, textBytes) &&
           copy<PyASCIIObject>(code->co_name, PyUnicode_Type, textBytes) &&
           copy<PyVarObject>(code->co_linetable, PyBytes_Type, tableBytes);
  }

 private:
  template <typename Header, typename Object, typename Size>
  bool copy(Object*& object, const PyTypeObject& type, Size sizeFrom) {
    constexpr std::size_t kMostBytes = 1U << 22U;
    Header header;
    const bool typed =
        checked_read(object, &header, sizeof header) != nullptr && Py_TYPE(&header) == &type;
    const std::size_t size = typed ? sizeFrom(header) : 0;
    if (size < sizeof header || size > kMostBytes) {
      return false;
    }
    // The spare zeros end any number in a torn line table. The header must be the one measured.
    void* buffer = buffers_.emplace_back(size + sizeof(std::uint64_t)).data();
    object = static_cast<Object*>(checked_read(object, buffer, size));
    std::memcpy(buffer, &header, sizeof header);
    return object != nullptr;
  }

  std::vector<std::vector<char>> buffers_;
};

}  // namespace

void configureSites(std::vector<std::string> hidden, std::string stdlib, PyThreadState* main) {
  configuration() = {std::move(hidden), std::move(stdlib), main};
}

std::string utf8(PyObject* text) {
  std::string bytes;
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); ++i) {
    const Py_UCS4 code = PyUnicode_READ_CHAR(text, i);
    if (boost::locale::utf::is_valid_codepoint(code)) {
      boost::locale::utf::utf_traits<char>::encode(code, std::back_inserter(bytes));
    } else {
      bytes += cat("\\u", std::hex, code);
    }
  }
  return bytes;
}

Stack userFrames(const Stack& all) {
  Stack stack;
  for (const Frame& frame : all) {
    // multiprocessing starts its children with `python -c`.
    const bool launcher = frame.file == "<string>" && &frame == &all.back() && all.size() > 1 &&
                          has(all[all.size() - 2].file, "/multiprocessing/");
    // Deep inside a framework, only the frames that identify the site and the user's own are kept.
    const bool wanted = stack.size() < (isLibrary(frame) ? kSiteDepth : kMostKeptFrames);
    if (wanted && !launcher && !isHidden(frame)) {
      stack.push_back({frame.file, frame.line, frame.function, isLibrary(frame)});
    }
  }
  return stack;
}

PythonSite currentSite(int graphTask) {
  std::optional<Gil> gil;
  if (checked_walk_needs_gil() != 0) {
    gil.emplace();
  }
  RawStack raw;
  PyThreadState* thread = PyGILState_GetThisThreadState();
  const Frames own(
      raw.data(),
      static_cast<std::size_t>(
          thread != nullptr ? checked_walk_frames(thread, raw.data(), kMostFrames) : 0));
  auto& cache = perProcess<SiteCache>();
  PythonSite site = own.empty() ? PythonSite{} : cache.lookUp(own);
  if (graphTask == -1 || site.inBackward) {
    return site;
  }
  // An autograd worker's stack continues in the thread that called backward(), which stays put.
  thread_local std::pair<int, std::vector<CheckedFrame>> caller{-1, {}};
  if (caller.first != graphTask) {
    caller = {graphTask, backwardCallerFrames()};
  }
  std::vector<CheckedFrame> joined(own.begin(), own.end());
  joined.insert(joined.end(), caller.second.begin(), caller.second.end());
  return cache.lookUp(joined);
}

std::optional<Stack> peekMainThread() {
  const auto peek = [](RawStack& raw) {
    const int count = checked_peek_frames(configuration().main, raw.data(), kMostFrames);
    return Frames(raw.data(), static_cast<std::size_t>(count));
  };
  if (configuration().main == nullptr) {
    return std::nullopt;
  }
  RawStack before;
  RawStack after;
  const Frames first = peek(before);
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  CodeCopies copies;
  std::vector<CheckedFrame> copied(first.begin(), first.end());
  const bool whole =
      std::ranges::all_of(copied, [&](auto& frame) { return copies.replace(frame); });
  // Frames that are still there after the copying have kept their code alive throughout.
  if (first.empty() || !whole || bytesOf(first) != bytesOf(peek(after))) {
    return std::nullopt;
  }
  return userFrames(resolve(copied));
}

}  // namespace checked_nccl
