#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/flags.h"

static struct options {
    const char *model;
    int64_t size;
    double share;
    int colour;
    bool fast;
} options;

#define AT(field) offsetof(struct options, field)

static const struct flag flags[] = {
    {"model", FLAG_STRING, AT(model), "MODEL", .help = ""},
    {"max-size", FLAG_INT, AT(size), "N", "7", .help = "", .min = 1, .max = 1e12, .alias = "ms"},
    {"share", FLAG_REAL, AT(share), "X", "0.5", .help = "", .min = 0, .max = 1},
    {"colour", FLAG_CHOICE, AT(colour), "red|green", "red", .help = ""},
    {"fast", FLAG_BOOL, AT(fast), NULL, "true", .help = ""},
    {0},
};

static struct error error;

static enum status parse_argv(bool export_given, char **argv) {
    int argc = 0;
    while (argv[argc])
        argc++;
    bool done;
    options = (struct options){0};
    struct flag_group group = {"Flags", flags, &options};
    return flags_parse(&(struct command){"test", "", &group, 1, "model", export_given}, argc, argv,
                       &done, &error);
}

#define PARSE(...) parse_argv(false, (char *[]){"test", __VA_ARGS__, NULL})

static void test_defaults_and_spellings(void **state) {
    (void)state;
    assert_int_equal(PARSE("some/model"), ST_OK);
    assert_string_equal(options.model, "some/model");
    assert_true(options.size == 7 && options.share == 0.5 && options.fast && options.colour == 0);
    assert_int_equal(PARSE("--max_size=2k", "--no-fast", "--colour", "green"), ST_OK);
    assert_true(options.size == 2000 && !options.fast && options.colour == 1);
    assert_int_equal(PARSE("-ms", "1.5GiB", "--fast=0"), ST_OK);
    assert_true(options.size == 3LL << 29 && !options.fast);
    assert_int_equal(PARSE("--ms", "32K"), ST_OK);
    assert_int_equal(options.size, 32768);
}

static void test_environment(void **state) {
    (void)state;
    setenv("TESSERA_MAX_SIZE", "9", 1);
    assert_int_equal(PARSE("m"), ST_OK);
    assert_int_equal(options.size, 9);
    assert_int_equal(parse_argv(true, (char *[]){"test", "--ms=3", NULL}), ST_OK);
    assert_int_equal(options.size, 3);
    assert_string_equal(getenv("TESSERA_MAX_SIZE"), "3");
    setenv("TESSERA_MAX_SIZE", "tcp://10.0.0.1:8000", 1);
    assert_int_equal(PARSE("m"), ST_OK);
    assert_int_equal(options.size, 7);
    setenv("TESSERA_MAX_SIZE", "many", 1);
    assert_int_equal(PARSE("m"), ST_INVALID);
    assert_non_null(strstr(error.text, "TESSERA_MAX_SIZE: 'many'"));
    unsetenv("TESSERA_MAX_SIZE");
}

static void test_mistakes_are_named(void **state) {
    (void)state;
    static char *const cases[][2] = {
        {"--size=1", "unknown flag --size"},
        {"--no-share", "unknown flag --no-share"},
        {"--share", "--share needs a value"},
        {"--share=nan", "not a number from 0 to 1"},
        {"--ms=0", "not an integer from 1"},
        {"--ms=1.5", "not an integer"},
        {"--ms=3x", "not an integer"},
        {"--colour=re", "not one of red|green"},
        {"second", "unexpected argument 'second'"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        assert_int_equal(PARSE("m", cases[i][0]), ST_INVALID);
        assert_non_null(strstr(error.text, cases[i][1]));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_defaults_and_spellings),
        cmocka_unit_test(test_environment),
        cmocka_unit_test(test_mistakes_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
