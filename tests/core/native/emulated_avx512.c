/* Takes the place of avx512.c for `make test-avx512`: the same loops, with SIMDe's plain C for each instruction. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <stdbool.h>

/* `make lint` reads this file too, and does not need SIMDe. */
#ifdef EMULATES
#include <simde/x86/avx512.h>

#define KERNEL

static bool is_supported(void) { return true; }
#endif

#include "avx512.c"
