// The little of JSON that the driver writes. It never reads any.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

using std::string;
using Dims = std::vector<int64_t>;

namespace json {
inline string number(int64_t value) { return std::to_string(value); }
inline string number(const void *address) { return number(int64_t(address)); }

// Python's reader takes these three words, which JSON itself lacks.
inline string real(double value) {
  if (!std::isfinite(value)) return std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
  char digits[32];
  snprintf(digits, sizeof digits, "%.17e", value);
  return digits;
}

inline string text(const string &value) {
  string out = "\"";
  for (char c : value) out += c >= ' ' && c <= '~' && c != '"' && c != '\\' ? c : '?';
  return out + '"';
}

inline string hex(const void *data, size_t size) {
  string out = "\"";
  for (size_t i = 0; i < size; i++)
    for (int shift : {4, 0}) out += "0123456789abcdef"[static_cast<const uint8_t *>(data)[i] >> shift & 15];
  return out + '"';
}

template <class Item, class Encode> string list(const Item *items, size_t count, Encode encode) {
  string out = "[";
  for (size_t i = 0; i < count; i++) out += (i ? "," : "") + encode(items[i]);
  return out + "]";
}

template <class Item> string list(const Item *items, size_t count) {
  return list(items, count, [](Item item) { return number(int64_t(item)); });
}

inline string list(const Dims &dims) { return list(dims.data(), dims.size()); }

// These two take items that are JSON already.
inline string array(const std::vector<string> &items) {
  return list(items.data(), items.size(), [](const string &item) { return item; });
}

template <class Pairs> string object(const Pairs &pairs) {
  string out;
  for (auto &[name, value] : pairs) out += (out.empty() ? "" : ",") + text(name) + ":" + value;
  return "{" + out + "}";
}

inline string tagged(const char *tag, const string &value) { return "{" + text(tag) + ":" + value + "}"; }
}  // namespace json
