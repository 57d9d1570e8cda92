// MindSpore converts an aclop operator's attributes by setting them on a ge::Operator and reading them back at once.
// So that much of CANN's graph library must really remember. The declarations only have to mangle as the real ones do.
#include <map>
#include <string>
#include <vector>

using std::string;

namespace {
template <class Value> Value &remembered(const string &name) {
  thread_local std::map<string, Value> values;
  return values[name];
}
}  // namespace

namespace ge {
using std::vector;

enum DataType {};

struct OperatorFactory {
  __attribute__((used)) static bool IsExistOp(const char *) { return true; }
  __attribute__((used)) static bool IsExistOp(const string &) { return true; }
};

#define SETTER(Name, Given, Kept) \
  __attribute__((used)) Operator &SetAttr(Name name, Given value) { return remembered<Kept>(name) = value, *this; }
#define GETTER(Name, Asked, Kept) \
  __attribute__((used)) int GetAttr(Name name, Asked &value) const { return value = remembered<Kept>(name), 0; }
#define NUMBER(Name, Type, Kept) SETTER(Name, Type, Kept) GETTER(Name, Type, Kept)
#define OBJECT(Name, Type) SETTER(Name, const Type &, Type) GETTER(Name, Type, Type)
#define ATTRIBUTES(Name)                                                                                     \
  NUMBER(Name, bool, bool) NUMBER(Name, float, float) NUMBER(Name, int, long) NUMBER(Name, unsigned, long)   \
  NUMBER(Name, long, long) OBJECT(Name, DataType) OBJECT(Name, string) OBJECT(Name, vector<bool>)            \
  OBJECT(Name, vector<float>) OBJECT(Name, vector<int>) OBJECT(Name, vector<long>) OBJECT(Name, vector<string>) \
  OBJECT(Name, vector<DataType>) OBJECT(Name, vector<vector<long>>)

struct Operator {
  ATTRIBUTES(const char *)
  ATTRIBUTES(const string &)
  SETTER(const char *, const char *, string)
};
}  // namespace ge
