/* flags.h: table-driven command lines. Every flag is also an environment variable:
 * --max-model-len is TESSERA_MAX_MODEL_LEN, and the command line wins. Main thread, at start. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

enum flag_kind {
    FLAG_BOOL,   /* bool; also --no-NAME and --NAME=false */
    FLAG_INT,    /* int64_t in [min, max]; k, M, G count in thousands and K, Ki, MiB... in 1024s */
    FLAG_REAL,   /* double in [min, max] */
    FLAG_STRING, /* const char *, borrowed from argv or the environment */
    FLAG_CHOICE, /* int or enum: the index in `value`, which lists the choices as "a|b|c" */
};

struct flag {
    const char *name; /* without dashes; NULL ends a table */
    enum flag_kind kind;
    size_t offset;        /* of the field in the group's target */
    const char *value;    /* what --help calls the value */
    const char *fallback; /* parsed like a given value; NULL leaves the field alone */
    const char *help;
    double min, max;
    const char *alias; /* another name, or NULL */
};

/* A name that stands in several groups sets all of them. */
struct flag_group {
    const char *title;
    const struct flag *flags;
    void *target;
};

struct command {
    const char *name;    /* "tessera serve" */
    const char *summary; /* under the usage line */
    const struct flag_group *groups;
    size_t n_groups;
    const char *operand; /* the flag that a bare argument sets, or NULL */
    bool export_given;   /* put given flags in the environment, where child programs read them */
};

/* Fills the targets from argv[1..argc). Sets *done after printing --help or --version. */
enum status flags_parse(const struct command *cmd, int argc, char **argv, bool *done,
                        struct error *err);
/* For main: exits with 0 after --help or --version, and with 2 after printing an error. */
void flags_parse_or_exit(const struct command *cmd, int argc, char **argv);
