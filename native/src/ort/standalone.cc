// The few functions that libc++'s headers call, for a build that does not link that library.
#include <cstdlib>
#include <new>
#include <vector>

// Only shapes and lists of tasks come from here. What grows with the data is Scratch, whose lack is an error.
void* operator new(size_t bytes) {
  void* const memory = malloc(bytes ? bytes : 1);
  if (!memory) {
    abort();
  }
  return memory;
}

void operator delete(void* memory) noexcept { free(memory); }
void operator delete(void* memory, size_t) noexcept { free(memory); }

void std::__libcpp_verbose_abort(const char*, ...) noexcept { abort(); }
