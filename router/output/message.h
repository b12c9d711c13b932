/* message.h: sorts a chat answer into reasoning, content and tool calls as it comes. It reads a
 * byte at a time and never takes back what it has put out, so the result depends neither on where
 * the pieces are cut nor on when they are sent. Time is linear in the text. No I/O. One thread at
 * a time. */
#pragma once

#include "router/prompt/chat_format.h"

/* What it borrows must outlive the message. */
struct message_rules {
    const struct chat_format *format;
    const json_t *tools; /* NULL if calls are not looked for */
    bool in_reasoning;   /* at the start */
    bool exact;          /* a grammar holds the answer to the format, so nothing is guessed */
    bool one_call;
};

struct tool_call {
    char *name;
    struct buf arguments; /* JSON, unless the call was cut short */
};

enum place { IN_CONTENT, IN_REASONING, IN_CALLS };

/* What the reader of one call remembers. */
struct call_reader {
    int state, depth;
    bool in_string, escaped;
    unsigned types; /* that the value may have */
    uint32_t n_arguments;
    struct buf word, value;
};

struct message {
    struct message_rules rules;

    /* What has come since message_sent, but for the calls' names. */
    struct buf reasoning, content;
    struct tool_call *calls;
    uint32_t n_calls, n_sent_calls;

    enum place place;
    bool reasoned;
    bool call_open; /* more of the last call's arguments may come */
    bool broken;    /* some call's arguments were never completed */
    bool done;      /* the one call allowed is complete, and the rest is ignored */

    bool has_reasoning, has_content, after_call;
    uint32_t newlines_to_skip;
    struct buf spelled; /* what may become a marker */
    struct buf blank;   /* white space that a marker may yet remove */
    struct buf raw;     /* what is content after all, unless it turns out to be a call */
    struct buf draft;   /* a call within reasoning, and all since: a call if reasoning never ends */
    size_t n_draft_opened; /* bytes of the tag that must follow its marker */
    bool rereading;        /* the draft, whose markers are spelled out */
    struct call_reader reader;
    size_t calls_capacity;
};

/* Owns no memory until something is pushed. */
struct message message_begin(struct message_rules rules);
/* Whole characters. */
void message_push_text(struct message *m, const char *text, size_t len);
/* For a marker that came as its own token. */
void message_push_marker(struct message *m, enum marker marker);
/* Whether this byte, pushed next, would be reasoning or a blank line after it. */
bool message_precedes_answer(const struct message *m, char c);
/* `by_choice` if the model ended the answer itself. */
void message_finish(struct message *m, bool by_choice);
void message_sent(struct message *m);
void message_free(struct message *m);
