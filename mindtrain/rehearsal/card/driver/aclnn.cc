// CANN's prebuilt operators. Each is called twice: once with its arguments, and once to launch it.
// Every handle is made here, so an argument's kind can be told from its value, and one function serves all operators.
#include <fcntl.h>

#include <memory>
#include <unordered_map>

#include "card.h"

namespace {
struct Argument {
  virtual string encoded() const = 0;
  virtual ~Argument() = default;
};
using SharedArgument = std::shared_ptr<Argument>;

string encoded(const SharedArgument &argument) { return argument ? argument->encoded() : "null"; }

struct Constant : Argument {
  string text;
  Constant(const char *kind, const string &value) : text(json::tagged(kind, value)) {}
  string encoded() const override { return text; }
};

struct Tensor : Argument {
  void *data;  // MindSpore moves a tensor between launches of one executor.
  string layout;
  string encoded() const override { return json::tagged("tensor", json::array({json::number(data), layout})); }
};

struct TensorList : Argument {
  std::vector<SharedArgument> items;
  string encoded() const override { return json::tagged("list", json::list(items.data(), items.size(), ::encoded)); }
};

struct Executor {
  std::vector<std::pair<uint64_t, SharedArgument>> words;
  string floats;
  bool is_repeatable = false;
};

std::mutex handles_lock;
auto &handles = *new std::unordered_map<const void *, SharedArgument>;

void *keep(Argument *argument) {
  Lock lock(handles_lock);
  handles[argument].reset(argument);
  return argument;
}

SharedArgument find_handle(const void *handle) {
  Lock lock(handles_lock);
  auto found = handles.find(handle);
  return found == handles.end() ? nullptr : found->second;
}

int drop(const void *handle) {
  Lock lock(handles_lock);
  handles.erase(handle);
  return 0;
}

// A word that is no handle may point to a short string. Writing it to a pipe fails, and does not crash, if it does not.
SharedArgument as_text(uint64_t word) {
  static int ends[2];
  static const bool is_open = pipe2(ends, O_CLOEXEC) == 0;
  static std::mutex piping;
  if (!is_open || word < (1 << 20)) return nullptr;
  Lock lock(piping);
  string text;
  for (char c; text.size() < 64 && write(ends[1], (char *)word + text.size(), 1) == 1 && read(ends[0], &c, 1) == 1; text += c)
    if (!c) return std::make_shared<Constant>("text", json::text(text));
  return nullptr;
}
}  // namespace

extern "C" {
// Integers and floats travel in separate registers, so the caller's list arrives as `words` and eight `floats`.
// It ends with two pointers to zeroed variables on the caller's stack: the workspace's size, and the executor.
int mindtrain_prepare(const uint64_t *words, int count, const double *floats) {
  if (!has_cards()) return 0;
  auto is_result = [&](uint64_t word) { return word - uint64_t(words) < 65536 && word % 8 == 0 && !*(uint64_t *)word; };
  auto executor = std::make_unique<Executor>();
  for (int i = 0; i + 1 < count; i++) {
    if (is_result(words[i]) && is_result(words[i + 1])) {
      executor->floats = json::hex(floats, 8 * sizeof(double));
      *(Executor **)words[i + 1] = executor.release();
      return 0;
    }
    SharedArgument known = find_handle((void *)words[i]);
    executor->words.emplace_back(words[i], known ? known : as_text(words[i]));
  }
  return kInvalidArgument;
}

int mindtrain_launch(const char *name, Executor *executor, Stream stream) {
  if (!executor) return has_cards() ? kInvalidArgument : 0;
  auto encode = [](const auto &word) { return json::array({json::number(word.first), encoded(word.second)}); };
  string words = json::list(executor->words.data(), executor->words.size(), encode);
  card().queue(stream, "aclnn", {json::text(name), words, executor->floats});
  if (!executor->is_repeatable) delete executor;
  return 0;
}

void *aclCreateTensor(const int64_t *dims, uint64_t rank, int dtype, const int64_t *strides, int64_t offset, int,
                      const int64_t *, uint64_t, void *data) {
  auto *tensor = new Tensor;
  tensor->data = data;
  tensor->layout = json::number(dtype) + "," + json::list(dims, rank) + "," + json::list(strides, strides ? rank : 0) +
                   "," + json::number(offset);
  return keep(tensor);
}

void *aclCreateTensorList(void *const *tensors, uint64_t count) {
  auto *list = new TensorList;
  for (uint64_t i = 0; i < count; i++) list->items.push_back(find_handle(tensors[i]));
  return keep(list);
}

void *aclCreateScalar(void *value, int dtype) {
  return keep(new Constant("scalar", json::array({json::number(dtype), json::hex(value, item_size(dtype))})));
}

void *aclCreateIntArray(const int64_t *values, uint64_t count) { return keep(new Constant("array", json::list(values, count))); }
void *aclCreateBoolArray(const bool *values, uint64_t count) { return keep(new Constant("array", json::list(values, count))); }

void *aclCreateFloatArray(const float *values, uint64_t count) {
  return keep(new Constant("array", json::list(values, count, json::real)));
}

int aclDestroyTensor(void *handle) { return drop(handle); }
int aclDestroyScalar(void *handle) { return drop(handle); }
int aclDestroyIntArray(void *handle) { return drop(handle); }
int aclDestroyBoolArray(void *handle) { return drop(handle); }
int aclDestroyFloatArray(void *handle) { return drop(handle); }

int aclDestroyTensorList(TensorList *list) {
  if (list)
    for (auto &item : list->items) drop(item.get());
  return drop(list);
}

int aclSetAclOpExecutorRepeatable(Executor *executor) {
  if (executor) executor->is_repeatable = true;
  return 0;
}

int aclDestroyAclOpExecutor(Executor *executor) { return delete executor, 0; }

int aclSetTensorAddr(void *, size_t, Tensor *tensor, void *data) {
  if (tensor) tensor->data = data;
  return 0;
}

int aclSetDynamicTensorAddr(void *, size_t, size_t index, TensorList *list, void *data) {
  return aclSetTensorAddr(nullptr, 0, static_cast<Tensor *>(list->items.at(index).get()), data);
}

// Only an operator whose result's size depends on the data is asked this, and the card serves none.
int aclGetViewShape(Tensor *, int64_t **, uint64_t *) { return kInvalidArgument; }
}
