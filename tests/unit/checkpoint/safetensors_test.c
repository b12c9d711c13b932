#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/checkpoint/safetensors.h"

#define INDEX "model.safetensors.index.json"
#define TENSOR(name, type, shape, offsets)                                                         \
    "\"" name "\":{\"dtype\":\"" type "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"

static char dir[] = "/tmp/tessera-test-XXXXXX";

/* With `framed`, as a safetensors file whose body is the 8 bytes "abcdefgh". */
static void put(const char *name, const char *text, bool framed) {
    char *path = xasprintf("%s/%s", dir, name);
    FILE *file = fopen(path, "wb");
    uint64_t len = strlen(text);
    assert_non_null(file);
    fwrite(&len, sizeof len, framed, file);
    fprintf(file, "%s%s", text, framed ? "abcdefgh" : "");
    fclose(file);
    free(path);
}

static int clear(void **state) {
    (void)state;
    static const char *const names[] = {"model.safetensors", INDEX, "one", "two"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char *path = xasprintf("%s/%s", dir, names[i]);
        unlink(path);
        free(path);
    }
    return 0;
}

static void assert_refused(const char *cause) {
    struct error err;
    assert_null(safetensors_open(dir, &err));
    if (!strstr(err.text, cause))
        fail_msg("'%s' does not say '%s'", err.text, cause);
}

static void test_shards(void **state) {
    (void)state;
    put("one", "{\"__metadata__\":{}," TENSOR("x.b", "BF16", "[1,2]", "[4,8]") "}", true);
    put("two", "{" TENSOR("x.a", "F32", "[]", "[0,4]") "," TENSOR("y", "I8", "[4]", "[4,8]") "}",
        true);
    put(INDEX, "{\"weight_map\":{\"x.b\":\"one\",\"x.a\":\"two\",\"y\":\"two\"}}", false);
    struct error err;
    struct safetensors *s = safetensors_open(dir, &err);
    assert_non_null(s);
    const struct stored_tensor *t = safetensors_find(s, "x.b");
    assert_true(t->type == DTYPE_BF16 && t->shape.rank == 2 && t->shape.dims[1] == 2);
    assert_memory_equal(t->data, "efgh", 4);
    assert_null(safetensors_find(s, "y")->data);
    assert_null(safetensors_find(s, "x"));
    assert_string_equal(safetensors_first_unused(s), "x.a");
    safetensors_skip(s, "x.");
    assert_string_equal(safetensors_first_unused(s), "y");
    safetensors_close(s);

    put("two", "{" TENSOR("x.b", "F32", "[]", "[0,4]") "}", true);
    assert_refused("tensor x.b is in two files");
    put(INDEX, "{\"weight_map\":{\"x.b\":\"three\"}}", false);
    assert_refused("three: No such file");
    put(INDEX, "{\"weight_map\":{\"x.b\":\"../one\"}}", false);
    assert_refused("plain file name");
}

static void test_broken_files(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{" TENSOR("t", "F32", "[3]", "[0,12]") "}", "tensor t: lies past the end"},
        {"{" TENSOR("t", "F32", "[1]", "[0,8]") "}", "does not match its shape"},
        {"{" TENSOR("t", "F32", "[4611686018427387906]", "[0,8]") "}", "does not match its shape"},
        {"{" TENSOR("t", "F32", "[4294967296,4294967296]", "[0,0]") "}", "needs a valid"},
        {"{" TENSOR("t", "F32", "[1]", "[8,4]") "}", "needs a valid"},
        {"{" TENSOR("t", "F32", "[1]", "[-4,0]") "}", "needs a valid"},
        {"{\"t\":7}", "needs a valid"},
        {"[]", "broken header"},
        {"{\"t\":", "broken header"},
        {"{}", "holds no tensors"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        put("model.safetensors", cases[i][0], true);
        assert_refused(cases[i][1]);
    }
    put("model.safetensors", "version https://git-lfs", false);
    assert_refused("Git LFS pointer");
    put("model.safetensors", "", false);
    assert_refused("too short");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(test_shards, clear),
        cmocka_unit_test_teardown(test_broken_files, clear),
    };
    if (!mkdtemp(dir))
        return 1;
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    rmdir(dir);
    return failed;
}
