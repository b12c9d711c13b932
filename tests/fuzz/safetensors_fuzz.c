/* A header, a NUL and the tensors' bytes. The input is also tried as a whole file. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"
#include "lib/checkpoint/safetensors.h"
#include "tests/fuzz/fuzz.h"

FUZZ_AS_JSON

static void view(const char *file, size_t size) {
    struct error err = {0};
    struct safetensors *s = safetensors_view(file, size, &err);
    if (!s) {
        fuzz_require_refusal(&err);
        return;
    }
    size_t count;
    for (const struct stored_tensor *t = safetensors_list(s, &count); count--; t++) {
        REQUIRE(t->bytes >= file && t->bytes <= file + size);
        REQUIRE(t->n_bytes <= (size_t)(file + size - t->bytes));
        REQUIRE(safetensors_find(s, t->name));
        long double bytes = t->data ? dtype_size(t->type) : 0;
        for (uint32_t i = 0; i < t->shape.rank; i++)
            bytes *= t->shape.dims[i];
        REQUIRE(!t->data || bytes == t->n_bytes);
    }
    safetensors_close(s);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    view((const char *)data, size);
    struct piece header = fuzz_take(&data, &size, '\0');
    uint64_t len = header.len;
    char *file = xmalloc(sizeof len + len + size);
    memcpy(mempcpy(mempcpy(file, &len, sizeof len), header.data, len), data, size);
    view(file, sizeof len + len + size);
    free(file);
    free(header.data);
    return 0;
}
