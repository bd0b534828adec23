// Named buffers, read from standard input and written back to standard output as
// "name bytes\n" and the bytes. Each has an allocation of its exact size, so ASan guards its ends.
#pragma once

#include <cstdint>
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include "lora_table.h"
#include "route_rule.h"

class Buffers {
 public:
  Buffers() {
    char name[64];
    size_t size;
    while (std::scanf("%63s %zu", name, &size) == 2 && std::getchar() == '\n') {
      std::vector<char>& bytes = buffers_[name] = std::vector<char>(size);
      if (size > 0 && std::fread(bytes.data(), 1, size, stdin) != size) break;
    }
  }

  void write() const {
    for (const auto& [name, bytes] : buffers_) {
      std::printf("%s %zu\n", name.c_str(), bytes.size());
      if (!bytes.empty()) std::fwrite(bytes.data(), 1, bytes.size(), stdout);
    }
  }

  // Null if there is none of that name.
  template <class T = void>
  T* data(const std::string& name) {
    return buffers_.count(name) ? reinterpret_cast<T*>(buffers_[name].data()) : nullptr;
  }

  int64_t integer(const std::string& name) { return *data<int64_t>(name); }

  ctx2lora::RouteRule route_rule() {
    const auto small = [&](const char* name) { return static_cast<int32_t>(integer(name)); };
    return {small("experts"),
            small("k"),
            ctx2lora::Scoring(small("scoring")),
            small("groups"),
            small("top_groups"),
            integer("group_by_top2") != 0,
            integer("renormalize") != 0,
            static_cast<float>(*data<double>("scale"))};
  }

 private:
  std::map<std::string, std::vector<char>> buffers_;
};
