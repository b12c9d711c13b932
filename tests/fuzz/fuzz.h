/* fuzz.h: what the fuzzers share. Each runs from the repository's root, on one thread. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "lib/base/error.h"

/* libFuzzer's entry points. */
int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
_Noreturn void fuzz_fail(const char *file, int line, const char *what);

bool fuzz_is_utf8(const char *text, size_t len);
/* Bad input must get a client's error, in words that can go into JSON. */
void fuzz_require_refusal(const struct error *err);

/* Bytes in an allocation of exactly their size, so that reading past them is noticed. */
struct piece {
    char *data; /* for the caller to free */
    size_t len;
};

/* Takes what comes before the separator, or everything, from the front of the input. */
struct piece fuzz_take(const uint8_t **data, size_t *size, char separator);

/* A mutator for inputs that hold JSON, from their first brace to their first NUL. Changing bytes
 * seldom leaves it valid, so this mostly changes values, and grafts those of earlier inputs. */
size_t fuzz_mutate_json(uint8_t *data, size_t size, size_t max_size, unsigned seed);
#define FUZZ_AS_JSON                                                                               \
    size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {   \
        return fuzz_mutate_json(data, size, max_size, seed);                                       \
    }
