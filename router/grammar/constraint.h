/* constraint.h: from what a request demands of its answer to the packed grammar and vocabulary that
 * a worker enforces it with. Compiling is bounded, and is not for the loop. Any thread. */
#pragma once

#include "lib/base/buf.h"
#include "lib/base/json.h"

struct tokenizer;

enum call_syntax {
    CALL_SYNTAX_NONE,
    CALL_SYNTAX_XML,     /* each call between the markers, as <function=NAME> and <parameter=KEY> */
    CALL_SYNTAX_ACTIONS, /* a JSON array of tool_call_id, tool_name and parameters between them */
};

/* How a model frames its answer. Each marker is a token's id, or -1 if there is none. */
struct answer_frame {
    int32_t reasoning_start, reasoning_end;
    int32_t text_start, text_end; /* around content */
    int32_t call_start, call_end;
    enum call_syntax calls;
    const uint32_t *stop_tokens; /* the model's own */
    uint32_t n_stop_tokens;
};

enum content_rule { CONTENT_FREE, CONTENT_OBJECT, CONTENT_SCHEMA, CONTENT_REGEX, CONTENT_CHOICE };

/* Starts as {0}, and borrows from the request's JSON. */
struct constraint {
    /* From constraint_read. */
    enum content_rule content;
    const json_t *rule; /* the schema, the pattern or the list of choices */
    const char *field;  /* where the request has it */
    bool means_object;  /* if the schema allows anything */

    /* From the caller. */
    bool in_reasoning;   /* the prompt ends inside it */
    const json_t *tools; /* in OpenAI's form, already checked; NULL if none may be called */
    bool must_call;      /* tool_choice is "required" or names a tool */
    const char *named;   /* that tool, which is among them, or NULL */
    bool one_call;       /* parallel_tool_calls is false */
    uint32_t min_tokens;
};

/* `response_format`, `structured_outputs` and the older `guided_` fields. */
void constraint_read(const struct fields *f, struct constraint *c);

/* Appends the grammar, or nothing if the answer is free. Failures name the field and the cause. */
enum status constraint_compile(const struct constraint *c, const struct answer_frame *frame,
                               struct buf *out, struct error *err);

/* Appends the bytes of the first `n_tokens` tokens, for matcher_pool_new. Special tokens and the
 * frame's markers get none, so no text can hold them. */
void constraint_vocabulary(const struct tokenizer *tok, uint32_t n_tokens,
                           const struct answer_frame *frame, struct buf *out);
