#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#include "lib/base/macros.h"
#include "lib/checkpoint/hub.h"

#define COMMIT "0123456789abcdef0123456789abcdef01234567"
#define REPO "cache/models--owner--model"

static char scratch[] = "/tmp/hub-test-XXXXXX";

static void write_ref(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

static int enter_scratch(void **state) {
    (void)state;
    static const char *const folders[] = {
        "cache", REPO, REPO "/refs", REPO "/snapshots", REPO "/snapshots/" COMMIT, "local"};
    if (!mkdtemp(scratch) || chdir(scratch) != 0)
        return -1;
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        mkdir(folders[i], 0700);
    write_ref(REPO "/refs/main", COMMIT);
    write_ref(REPO "/refs/edited", COMMIT "\n");
    write_ref(REPO "/refs/gone", "ffffffffffffffffffffffffffffffffffffffff");
    write_ref(REPO "/refs/broken", "..");
    return 0;
}

static int unlink_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static int leave_scratch(void **state) {
    (void)state;
    return nftw(scratch, unlink_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void expect_repo(const char *expected) {
    struct hub_paths paths;
    assert_int_equal(hub_paths_init(&paths, "a/b", "main", &(struct error){0}), ST_OK);
    assert_string_equal(paths.repo, expected);
    hub_paths_free(&paths);
}

static void test_variables_place_the_cache(void **state) {
    (void)state;
    unsetenv("HF_HUB_CACHE");
    unsetenv("XDG_CACHE_HOME");
    setenv("HF_HOME", "", 1);
    setenv("HOME", "/home/u", 1);
    expect_repo("/home/u/.cache/huggingface/hub/models--a--b");
    setenv("XDG_CACHE_HOME", "/xdg", 1);
    expect_repo("/xdg/huggingface/hub/models--a--b");
    setenv("HF_HOME", "~/hf", 1);
    expect_repo("/home/u/hf/hub/models--a--b");
    setenv("HF_HUB_CACHE", "/models", 1);
    expect_repo("/models/models--a--b");
}

static void test_names_cannot_leave_the_cache(void **state) {
    (void)state;
    static const char *const names[] = {"", "/a", "a/", "a/b/c", "../a", "a/..", "a--b", "a b"};
    static const char *const revisions[] = {"", "..", "/main", "a/../b", "a//b", "a\n"};
    struct hub_paths paths;
    struct error err;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        assert_int_equal(hub_paths_init(&paths, names[i], "main", &err), ST_INVALID);
    for (size_t i = 0; i < COUNT_OF(revisions); i++)
        assert_int_equal(hub_paths_init(&paths, "a/b", revisions[i], &err), ST_INVALID);
    assert_int_equal(hub_paths_init(&paths, "gpt2", "refs/pr/1", &err), ST_OK);
    hub_paths_free(&paths);
}

static void expect_located(const char *model, const char *revision, const char *expected) {
    char *dir;
    assert_int_equal(hub_locate(model, revision, &dir, &(struct error){0}), ST_OK);
    assert_string_equal(dir, expected);
    free(dir);
}

static void expect_absent(const char *model, const char *revision, const char *advice) {
    char *dir;
    struct error err;
    assert_int_equal(hub_locate(model, revision, &dir, &err), ST_NOT_FOUND);
    assert_null(dir);
    assert_non_null(strstr(err.text, advice));
}

static void test_locate(void **state) {
    (void)state;
    setenv("HF_HUB_CACHE", "cache", 1);
    expect_located("local", "main", "local");
    expect_located("owner/model", "main", REPO "/snapshots/" COMMIT);
    expect_located("owner/model", "edited", REPO "/snapshots/" COMMIT);
    expect_located("owner/model", COMMIT, REPO "/snapshots/" COMMIT);
    expect_absent("owner/other", "main", "`tessera pull owner/other`");
    expect_absent("owner/model", "gone", "`tessera pull owner/model --revision gone`");
    expect_absent("owner/model", "broken", "tessera pull");
    expect_absent("./absent", "main", "no folder ./absent");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_variables_place_the_cache),
        cmocka_unit_test(test_names_cannot_leave_the_cache),
        cmocka_unit_test(test_locate),
    };
    return cmocka_run_group_tests(tests, enter_scratch, leave_scratch);
}
