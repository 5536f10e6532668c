// Writes a flat JSON object, the form in which Python reads a plan.
#pragma once

#include <cstdint>
#include <string>

namespace torch_ext {

class JsonObject {
 public:
  explicit JsonObject(const std::string& kernel) : text_("{\"kernel\": \"" + kernel + "\"") {}

  JsonObject& add(const std::string& name, int64_t value) {
    text_ += ", \"" + name + "\": " + std::to_string(value);
    return *this;
  }

  std::string str() const { return text_ + "}"; }

 private:
  std::string text_;
};

}  // namespace torch_ext
