#include "loadtest/reply.h"

#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"

enum { MAX_PENDING_BYTES = 1 << 20 };

/* The server's text goes on one line of a terminal. */
static void flatten(char *text) {
    for (char *c = text; *c; c++)
        *c = (uint8_t)*c < ' ' ? ' ' : *c;
}

void reply_fail(struct reply *r, const char *cause, const char *message) {
    if (*r->cause)
        return;
    snprintf(r->cause, sizeof r->cause, "%s", cause);
    error_set(&r->failure, ST_IO, "%s", message);
    flatten(r->failure.text);
}

/* The message of an error in OpenAI's shape, or else the whole text. */
static const char *message_of(const json_t *body, const char *text) {
    const char *message =
        json_string_value(json_object_get(json_object_get(body, "error"), "message"));
    return message ? message : text;
}

static void check_text(struct reply *r, const json_t *piece) {
    enum { CONTEXT = 30 };
    const struct buf *answer = &r->request->answer;
    size_t len = json_string_length(piece);
    if (!answer->len || !len || r->wrong.code)
        return;
    const char *text = json_string_value(piece);
    size_t same = 0;
    while (same < len && r->matched < answer->len && text[same] == answer->data[r->matched]) {
        same++;
        r->matched++;
    }
    int before = (int)MIN(r->matched, CONTEXT);
    const char *due = answer->data + r->matched;
    if (same < len)
        error_set(&r->wrong, ST_INVALID, "after \"%.*s\" came \"%.*s\", not \"%.*s\"", before,
                  due - before, CONTEXT, text + same, CONTEXT, due);
}

static void check_ending(struct reply *r, const char *reason) {
    const struct buf *answer = &r->request->answer;
    if (answer->len && !r->wrong.code && (r->matched < answer->len || strcmp(reason, "stop") != 0))
        error_set(&r->wrong, ST_INVALID, "it ended with \"%s\" after %zu of %zu bytes", reason,
                  r->matched, answer->len);
}

/* Of a chunk or of a whole reply. */
static void check_choice(struct reply *r, const json_t *choice, const char *holder) {
    const char *reason = json_string_value(json_object_get(choice, "finish_reason"));
    const json_t *piece = json_object_get(json_object_get(choice, holder), "content");
    check_text(r, piece);
    if (r->request->continues && json_is_string(piece) && r->text.len < MAX_PENDING_BYTES)
        buf_append(&r->text, json_string_value(piece), json_string_length(piece));
    if (reason)
        check_ending(r, reason);
    r->finished |= reason != NULL;
}

static bool has_text(const json_t *choice) {
    const json_t *delta = json_object_get(choice, "delta");
    static const char *const keys[] = {"content", "reasoning", "reasoning_content"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (json_string_length(json_object_get(delta, keys[i])))
            return true;
    return json_array_size(json_object_get(delta, "tool_calls")) ||
           json_string_length(json_object_get(choice, "text"));
}

static void read_choice(struct reply *r, const json_t *choice, uint64_t now_ns) {
    const json_t *delta = json_object_get(choice, "delta");
    bool text = has_text(choice), ends = json_is_string(json_object_get(choice, "finish_reason"));
    r->first_ns = r->first_ns ? r->first_ns : now_ns;
    r->last_ns = now_ns;
    check_choice(r, choice, "delta");
    if (text && !r->first_text_ns)
        r->first_text_ns = now_ns;
    /* A token may have no text yet, but a bare role or ending is no token. */
    if (!text && (ends || json_is_string(json_object_get(delta, "role"))))
        return;
    if (r->last_token_ns)
        samples_add(&r->gaps_ms, 1000 * clock_seconds(now_ns - r->last_token_ns));
    r->last_token_ns = now_ns;
    r->output_tokens += !r->counted;
}

static void read_usage(struct reply *r, const json_t *usage) {
    const json_t *output = json_object_get(usage, "completion_tokens");
    if (!json_is_integer(output))
        return;
    r->counted = true;
    r->output_tokens = json_integer_value(output);
    r->input_tokens = json_integer_value(json_object_get(usage, "prompt_tokens"));
    r->cached_tokens = json_integer_value(
        json_object_get(json_object_get(usage, "prompt_tokens_details"), "cached_tokens"));
    int64_t due = r->request->answer_tokens;
    if (due && r->finished && !r->wrong.code && r->output_tokens != due)
        error_set(&r->wrong, ST_INVALID, "usage counts %jd tokens, not %jd",
                  (intmax_t)r->output_tokens, (intmax_t)due);
}

static void read_line(struct reply *r, const char *line, uint64_t now_ns) {
    if (strncmp(line, "data:", 5) != 0)
        return;
    const char *data = line + 5 + strspn(line + 5, " ");
    if (strncmp(data, "[DONE]", 6) == 0)
        return;
    json_t *event = json_loads(data, JSON_ALLOW_NUL, NULL);
    const json_t *error = json_object_get(event, "error");
    const json_t *choice = json_array_get(json_object_get(event, "choices"), 0);
    if (!json_is_object(event))
        reply_fail(r, "bad_stream", data);
    else if (error && !json_is_null(error))
        reply_fail(r, "stream_error", message_of(event, data));
    else if (choice)
        read_choice(r, choice, now_ns);
    read_usage(r, json_object_get(event, "usage"));
    json_decref(event);
}

static void read_whole(struct reply *r) {
    const char *text = r->pending.len ? r->pending.data : "";
    json_t *body = json_loads(text, JSON_ALLOW_NUL, NULL);
    const json_t *choice = json_array_get(json_object_get(body, "choices"), 0);
    if (choice)
        check_choice(r, choice, "message");
    else
        reply_fail(r, "bad_reply", message_of(body, text));
    read_usage(r, json_object_get(body, "usage"));
    json_decref(body);
}

bool reply_read(struct reply *r, long status, const char *bytes, size_t len, uint64_t now_ns) {
    buf_append(&r->pending, bytes, len);
    if (status == 200 && r->request->unstreamed && r->pending.len > MAX_PENDING_BYTES)
        reply_fail(r, "bad_reply", "the reply is longer than 1 MiB");
    if (status != 200 || r->request->unstreamed)
        return r->pending.len <= MAX_PENDING_BYTES;
    size_t done = 0;
    for (char *end; (end = memchr(r->pending.data + done, '\n', r->pending.len - done));) {
        *end = '\0';
        read_line(r, r->pending.data + done, now_ns);
        done = (size_t)(end + 1 - r->pending.data);
    }
    buf_drop(&r->pending, done);
    if (r->pending.len > MAX_PENDING_BYTES)
        reply_fail(r, "bad_stream", "a line is longer than 1 MiB");
    r->hung_up = r->request->hang_up == HANG_UP_AFTER_CHUNKS && !r->finished &&
                 (size_t)r->output_tokens >= r->request->hang_up_after;
    return !*r->cause && !r->hung_up;
}

void reply_end(struct reply *r, long status, uint64_t now_ns) {
    r->end_ns = now_ns;
    if (status != 0 && status != 200) {
        const char *text = r->pending.len ? r->pending.data : "";
        json_t *body = json_loads(text, 0, NULL);
        char cause[sizeof r->cause];
        snprintf(cause, sizeof cause, "http_%d", (int)status);
        reply_fail(r, cause, message_of(body, text));
        json_decref(body);
    }
    if (r->request->unstreamed && !r->hung_up && !*r->cause)
        read_whole(r);
    if (!r->finished && !r->hung_up)
        reply_fail(r, "unfinished", "the stream ended without a finish_reason");
    flatten(r->wrong.text);
}

void reply_free(struct reply *r) {
    samples_free(&r->gaps_ms);
    buf_free(&r->pending);
    buf_free(&r->text);
}
