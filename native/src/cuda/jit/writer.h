// Writing the statements of a kernel.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace onnx_ops {

// The text, with each `$` replaced by the next argument.
template <class... Parts>
std::string filled_in(std::string_view text, const Parts&... parts) {
  std::string result;
  [[maybe_unused]] const auto add = [&](const auto& part) {
    const size_t place = text.find('$');
    result += text.substr(0, place);
    text.remove_prefix(place + 1);
    if constexpr (std::is_integral_v<std::decay_t<decltype(part)>>) {
      result += std::to_string(part);
    } else {
      result += part;
    }
  };
  (add(parts), ...);
  return result += text;
}

// The expressions for some neighbouring elements.
using Lanes = std::vector<std::string>;

inline std::string listed(const Lanes& lanes) {
  std::string text;
  for (const std::string& lane : lanes) {
    text += (text.empty() ? "" : ", ") + lane;
  }
  return text;
}

class Writer {
 public:
  template <class... Parts>
  void line(std::string_view text, const Parts&... parts) {
    source += filled_in(text, parts...) + '\n';
  }

  // Writes a heading, and then in braces what `body` writes. What is remembered within is then forgotten.
  template <class Body>
  void block(const std::string& heading, Body body) {
    line("$ {", heading);
    scopes_.emplace_back();
    body();
    scopes_.pop_back();
    line("}");
  }

  // What `make` gave for this key, in this block or one around it. Failing that, it is called.
  template <class Make>
  Lanes remembered(const std::string& key, Make make) {
    for (const auto& scope : scopes_) {
      if (const auto found = scope.find(key); found != scope.end()) {
        return found->second;
      }
    }
    const Lanes made = make();
    return scopes_.back()[key] = made;
  }

  std::string new_name() { return filled_in("v$", names_++); }

  // The name of a constant with this value.
  template <class... Parts>
  std::string let(std::string_view text, const Parts&... parts) {
    const std::string value = filled_in(text, parts...);
    return remembered(value, [&] {
      const std::string name = new_name();
      line("const auto $ = $;", name, value);
      return Lanes{name};
    })[0];
  }

  Lanes variables(int count, const std::string& value) {
    Lanes names;
    for (int lane = 0; lane < count; ++lane) {
      names.push_back(new_name());
      line("T $ = $;", names.back(), value);
    }
    return names;
  }

  void assign(const Lanes& variables, const Lanes& values) {
    for (size_t lane = 0; lane < variables.size(); ++lane) {
      line("$ = $;", variables[lane], values[lane]);
    }
  }

  std::string source;

 private:
  std::vector<std::map<std::string, Lanes>> scopes_ = {{}};
  int names_ = 0;
};

}  // namespace onnx_ops
