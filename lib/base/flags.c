#include "lib/base/flags.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"
#include "lib/base/version.h"

enum { NAME_MAX_LEN = 96 };

static void variable_name(const char *flag, char out[NAME_MAX_LEN]) {
    snprintf(out, NAME_MAX_LEN, "TESSERA_%s", flag);
    for (char *c = out; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
}

static int choice_index(const char *choices, const char *text) {
    for (int index = 0;; index++) {
        size_t len = strcspn(choices, "|");
        if (len == strlen(text) && strncasecmp(choices, text, len) == 0)
            return index;
        if (!choices[len])
            return -1;
        choices += len + 1;
    }
}

/* As in vLLM, a lone lower-case letter is decimal and a lone capital is binary. */
static double suffix_scale(const char *suffix) {
    static const char letters[] = "kmgt";
    if (!*suffix)
        return 1;
    const char *letter = strchr(letters, tolower((unsigned char)*suffix));
    int tail = choice_index("|b|i|ib", suffix + 1);
    if (!letter || tail < 0)
        return NAN;
    bool binary = tail >= 2 || (tail == 0 && isupper((unsigned char)*suffix));
    return pow(binary ? 1024 : 1000, (double)(letter - letters + 1));
}

static enum status assign_number(const struct flag *flag, void *field, const char *text,
                                 struct error *err) {
    bool whole = flag->kind == FLAG_INT;
    char *end;
    double x = strtod(text, &end);
    x *= whole ? suffix_scale(end) : *end ? NAN : 1;
    if (end == text || !(x >= flag->min && x <= flag->max) || (whole && x != floor(x)))
        return error_set(err, ST_INVALID, "'%s' is not %s from %.16g to %.16g", text,
                         whole ? "an integer" : "a number", flag->min, flag->max);
    if (whole)
        *(int64_t *)field = (int64_t)x;
    else
        *(double *)field = x;
    return ST_OK;
}

static enum status assign(const struct flag *flag, void *target, const char *text,
                          struct error *err) {
    void *field = (char *)target + flag->offset;
    if (flag->kind == FLAG_INT || flag->kind == FLAG_REAL)
        return assign_number(flag, field, text, err);
    if (flag->kind == FLAG_STRING) {
        *(const char **)field = text;
        return ST_OK;
    }
    const char *choices = flag->kind == FLAG_BOOL ? "false|true|0|1|no|yes|off|on" : flag->value;
    int index = choice_index(choices, text);
    if (index < 0)
        return error_set(err, ST_INVALID, "'%s' is not one of %s", text, choices);
    if (flag->kind == FLAG_BOOL)
        *(bool *)field = index % 2;
    else
        *(int *)field = index;
    return ST_OK;
}

static enum status assign_initial(const struct flag *flag, void *target, struct error *err) {
    char variable[NAME_MAX_LEN];
    variable_name(flag->name, variable);
    const char *text = getenv(variable);
    /* Kubernetes sets TESSERA_PORT=tcp://... for a Service named tessera. */
    if (!text || !*text || (flag->kind == FLAG_INT && strstr(text, "://")))
        text = flag->fallback;
    if (text && assign(flag, target, text, err) != ST_OK)
        return error_prefix(err, "%s", variable);
    return ST_OK;
}

static const struct flag *find_in(const struct flag_group *group, const char *name) {
    for (const struct flag *flag = group->flags; flag->name; flag++)
        if (strcmp(flag->name, name) == 0 || (flag->alias && strcmp(flag->alias, name) == 0))
            return flag;
    return NULL;
}

static const struct flag *find(const struct command *cmd, const char *name) {
    const struct flag *flag = NULL;
    for (size_t g = 0; g < cmd->n_groups && !flag; g++)
        flag = find_in(&cmd->groups[g], name);
    return flag;
}

static enum status assign_given(const struct command *cmd, const char *name, const char *text,
                                struct error *err) {
    for (size_t g = 0; g < cmd->n_groups; g++) {
        const struct flag *flag = find_in(&cmd->groups[g], name);
        if (flag && assign(flag, cmd->groups[g].target, text, err) != ST_OK)
            return error_prefix(err, "--%s", name);
    }
    if (cmd->export_given) {
        char variable[NAME_MAX_LEN];
        variable_name(name, variable);
        setenv(variable, text, 1);
    }
    return ST_OK;
}

/* Takes the flag at argv[*at], and its value if that is the next argument. */
static enum status take_flag(const struct command *cmd, int argc, char **argv, int *at,
                             struct error *err) {
    const char *given = argv[*at] + (argv[*at][1] == '-' ? 2 : 1);
    size_t len = strcspn(given, "=");
    const char *text = given[len] ? given + len + 1 : NULL;
    char name[NAME_MAX_LEN] = {0};
    for (size_t i = 0; i < MIN(len, sizeof name - 1); i++)
        name[i] = (char)(given[i] == '_' ? '-' : given[i]);

    const struct flag *flag = find(cmd, name);
    if (!flag && !text && strncmp(name, "no-", 3) == 0) {
        flag = find(cmd, name + 3);
        flag = flag && flag->kind == FLAG_BOOL ? flag : NULL;
        text = "false";
    }
    if (!flag)
        return error_set(err, ST_INVALID, "unknown flag --%s", name);
    if (!text && flag->kind == FLAG_BOOL)
        text = "true";
    if (!text && *at + 1 == argc)
        return error_set(err, ST_INVALID, "--%s needs a value", name);
    return assign_given(cmd, flag->name, text ? text : argv[++*at], err);
}

static void print_flag(const struct flag *flag) {
    printf("  --%s%s", flag->kind == FLAG_BOOL ? "[no-]" : "", flag->name);
    if (flag->alias)
        printf(", --%s", flag->alias);
    if (flag->kind != FLAG_BOOL)
        printf(" %s", flag->value);
    printf("\n        %s", flag->help);
    if (flag->fallback)
        printf(" (default: %s)", flag->fallback);
    printf("\n");
}

static void print_help(const struct command *cmd) {
    const struct flag *operand = cmd->operand ? find(cmd, cmd->operand) : NULL;
    printf("Usage: %s%s%s [flags]\n\n%s\n", cmd->name, operand ? " " : "",
           operand ? operand->value : "", cmd->summary);
    for (size_t g = 0; g < cmd->n_groups; g++) {
        printf("\n%s:\n", cmd->groups[g].title);
        for (const struct flag *flag = cmd->groups[g].flags; flag->name; flag++)
            if (find(cmd, flag->name) == flag)
                print_flag(flag);
    }
    printf("\nEvery flag is also an environment variable: --some-flag is TESSERA_SOME_FLAG.\n"
           "--help prints this, and --version the release.\n");
}

static bool print_if_asked(const struct command *cmd, const char *arg) {
    if (strcmp(arg, "--help") == 0 || strcmp(arg, "-h") == 0)
        print_help(cmd);
    else if (strcmp(arg, "--version") == 0)
        printf("%s %s\n", cmd->name, TESSERA_VERSION);
    else
        return false;
    return true;
}

enum status flags_parse(const struct command *cmd, int argc, char **argv, bool *done,
                        struct error *err) {
    *done = false;
    for (size_t g = 0; g < cmd->n_groups; g++)
        for (const struct flag *flag = cmd->groups[g].flags; flag->name; flag++)
            TRY(assign_initial(flag, cmd->groups[g].target, err));
    const char *operand = cmd->operand;
    for (int at = 1; at < argc; at++) {
        *done = print_if_asked(cmd, argv[at]);
        if (*done)
            break;
        if (argv[at][0] == '-' && argv[at][1]) {
            TRY(take_flag(cmd, argc, argv, &at, err));
        } else if (operand) {
            TRY(assign_given(cmd, operand, argv[at], err));
            operand = NULL;
        } else {
            return error_set(err, ST_INVALID, "unexpected argument '%s'", argv[at]);
        }
    }
    return ST_OK;
}

void flags_parse_or_exit(const struct command *cmd, int argc, char **argv) {
    struct error err;
    bool done;
    if (flags_parse(cmd, argc, argv, &done, &err) != ST_OK) {
        fprintf(stderr, "%s: %s (see --help)\n", cmd->name, err.text);
        exit(2);
    }
    if (done)
        exit(0);
}
