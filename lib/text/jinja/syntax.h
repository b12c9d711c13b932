/* syntax.h: a compiled template. It lives in the arena of the job that parsed it, and is read-only
 * from then on. */
#pragma once

#include "lib/text/jinja/builtins.h"

/* Beside each kind, the fields it uses. A `list` is linked by `next`, and so is a body. */
enum node_kind {
    N_LITERAL,   /* value */
    N_VARIABLE,  /* slot, name; as a macro's parameter, a is its default */
    N_LIST,      /* list */
    N_TUPLE,     /* list */
    N_DICT,      /* list: key, value, key, value... */
    N_ATTRIBUTE, /* a.name */
    N_ITEM,      /* a[b] */
    N_SLICE,     /* a[list: start, stop, step] */
    N_CALL,      /* a(list) */
    N_FILTER,    /* a | name(list), with its builtin if there is one */
    N_TEST,      /* a is name(list), likewise */
    N_NAMED,     /* name=a, in a call's list */
    N_NOT,       /* not a */
    N_BINARY,    /* a op b */
    N_CHOICE,    /* b if a else c */
    N_CAPTURE,   /* what the body b writes */

    N_PRINT, /* a */
    N_IF,    /* the body b if a, else the body c */
    N_FOR,   /* for list in a if d: the body b, else the body c */
    N_SET,   /* list = a */
    N_MACRO, /* slot, name; parameters in list; the body b */
    N_BREAK,
    N_CONTINUE,
};

struct node {
    enum node_kind kind;
    int line;
    enum op op;
    size_t slot;
    struct span name;
    struct value value;
    const struct builtin *builtin;
    struct node *a, *b, *c, *d, *list, *next;
};

enum { SLOT_LOOP }; /* the slot of the name "loop" */

struct program {
    struct node *body;
    struct span *names; /* of variables, by slot */
    size_t n_names;
};

/* Both end the job on failure. */
void program_parse(struct program *program, struct job *job, struct span source);
/* Writes to vm->out. The variables are as in struct template_input. */
void program_run(const struct program *program, struct vm *vm, const json_t *own,
                 const json_t *user);
