// What the generated stubs need. They define every other symbol that MindSpore's plugin links against.
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>

// Returned through a hidden pointer, like the real classes, whose inline destructors expect null members.
template <int Words> struct Blank {
  void *member[Words] = {};
  ~Blank() {}
};

static char any_handle[4096];

#define EIGHT(make, prefix) make(prefix##0), make(prefix##1), make(prefix##2), make(prefix##3), \
                            make(prefix##4), make(prefix##5), make(prefix##6), make(prefix##7)
#define WORDS(make) EIGHT(make, a), EIGHT(make, b), EIGHT(make, c), EIGHT(make, d), EIGHT(make, e), EIGHT(make, f)
#define WORD(name) uint64_t name
#define REAL(name) double name
#define NAME(name) name

extern "C" {
int mindtrain_prepare(const uint64_t *, int, const double *);
int mindtrain_launch(const char *, void *, void *);

// Every operator's GetWorkspaceSize is an alias of this. The launch that follows knows the operator's name.
int mindtrain_any_arguments(WORDS(WORD), EIGHT(REAL, x)) {
  uint64_t words[] = {WORDS(NAME)};
  double floats[] = {EIGHT(NAME, x)};
  return mindtrain_prepare(words, sizeof words / sizeof *words, floats);
}

// Python cannot make a std::string, which the setters of MindSpore's context take.
void set_context_string(std::shared_ptr<void> (*context)(), void (*setter)(void *, const std::string &), const char *text) {
  setter(context().get(), text);
}
}
