/* calls.h: between message.c and the reader of each syntax of tool calls. */
#pragma once

#include "router/output/message.h"

#define XML_FUNCTION "<function="

struct call_syntax_reader {
    void (*take)(struct message *m, char c);
    /* Whether a marker would be part of an argument here. */
    bool (*in_value)(const struct message *m);
    /* Nothing more comes for the open call. `by_choice` unless it was cut short. */
    void (*end)(struct message *m, bool by_choice);
};

extern const struct call_syntax_reader xml_calls, json_calls;

/* Starts a call, which makes what is in m->raw part of it. */
void calls_open(struct message *m, const char *name, size_t len);
/* The open call's. */
struct buf *calls_arguments(struct message *m);
void calls_close(struct message *m);
/* Goes back to content, beginning with m->raw. */
void calls_leave(struct message *m);

static inline bool is_blank(char c) {
    return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}
