// CANN's older operator interface, in which an operator has a name, positional operands and named attributes.
#include <map>

#include "card.h"

namespace {
struct Description {
  int dtype;
  Dims shape;
  string name, constant;
};

struct Buffer {
  void *data;
  size_t size;
};

using Attributes = std::map<string, string>;

// An operand on the host is sent by value.
string operand(const Description *description, const Buffer *buffer) {
  if (!description || !buffer || description->dtype < 0) return "null";
  string value = description->constant;
  if (value.empty()) value = buffer->data && !card().holds(buffer->data) ? json::hex(buffer->data, buffer->size) : "null";
  return json::array({json::number(buffer->data), json::number(description->dtype), json::list(description->shape), value,
                      json::text(description->name)});
}

string operands(int count, Description *const *descriptions, Buffer *const *buffers) {
  std::vector<string> items;
  for (int i = 0; i < count; i++) items.push_back(operand(descriptions[i], buffers[i]));
  return json::array(items);
}
}  // namespace

extern "C" {
void *aclCreateTensorDesc(int dtype, int rank, const int64_t *dims, int) { return new Description{dtype, Dims(dims, dims + rank)}; }
void aclDestroyTensorDesc(Description *description) { delete description; }
void aclSetTensorDescName(Description *description, const char *name) { description->name = name; }
int aclSetTensorConst(Description *description, void *data, size_t size) { return description->constant = json::hex(data, size), 0; }
size_t aclDataTypeSize(int dtype) { return item_size(dtype); }
size_t aclGetTensorDescNumDims(Description *description) { return description->shape.size(); }
int64_t aclGetTensorDescDim(Description *description, size_t axis) { return description->shape[axis]; }
int aclGetTensorDescDimV2(Description *description, size_t axis, int64_t *dim) { return *dim = description->shape[axis], 0; }

size_t aclGetTensorDescSize(Description *description) {
  size_t size = item_size(description->dtype);
  for (int64_t dim : description->shape) size *= dim;
  return size;
}

void *aclCreateDataBuffer(void *data, size_t size) { return new Buffer{data, size}; }
int aclUpdateDataBuffer(Buffer *buffer, void *data, size_t size) { return *buffer = {data, size}, 0; }
void *aclGetDataBufferAddr(Buffer *buffer) { return buffer->data; }
int aclDestroyDataBuffer(Buffer *buffer) { return delete buffer, 0; }

void *aclopCreateAttr() { return new Attributes; }
void aclopDestroyAttr(Attributes *attributes) { delete attributes; }

#define ATTRIBUTE(Kind, encoded, ...) \
  int aclopSetAttr##Kind(Attributes *attributes, const char *name, __VA_ARGS__) { return (*attributes)[name] = encoded, 0; }
ATTRIBUTE(Bool, value ? "true" : "false", uint8_t value)
ATTRIBUTE(Int, json::number(value), int64_t value)
ATTRIBUTE(DataType, json::number(value), int value)
ATTRIBUTE(Float, json::real(value), float value)
ATTRIBUTE(String, json::text(value), const char *value)
ATTRIBUTE(ListBool, json::list(values, count), int count, const uint8_t *values)
ATTRIBUTE(ListInt, json::list(values, count), int count, const int64_t *values)
ATTRIBUTE(ListDataType, json::list(values, count), int count, const int *values)
ATTRIBUTE(ListFloat, json::list(values, count, json::real), int count, const float *values)
ATTRIBUTE(ListString, json::list(values, count, json::text), int count, const char **values)
ATTRIBUTE(ListListInt, json::list(rows, count, [&](const int64_t *row) { return json::list(row, *sizes++); }), int count,
          const int *sizes, const int64_t *const *rows)
#undef ATTRIBUTE

int aclopCompileAndExecute(const char *name, int input_count, Description *const *inputs, Buffer *const *input_data,
                           int output_count, Description *const *outputs, Buffer *const *output_data,
                           Attributes *attributes, int, int, const char *, Stream stream) {
  if (!has_cards()) return 0;
  card().queue(stream, "aclop",
               {json::text(name), operands(input_count, inputs, input_data), operands(output_count, outputs, output_data),
                attributes ? json::object(*attributes) : "{}"});
  return 0;
}

int aclopCompileAndExecuteV2(const char *name, int input_count, Description *const *inputs, Buffer *const *input_data,
                             int output_count, Description *const *outputs, Buffer *const *output_data,
                             Attributes *attributes, int, int, const char *, Stream stream) {
  aclopCompileAndExecute(name, input_count, inputs, input_data, output_count, outputs, output_data, attributes, 0, 0,
                         nullptr, stream);
  return card().drain(stream);
}
}
