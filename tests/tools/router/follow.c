/* follow DIR: holds texts against grammars, with the tokenizer in DIR and no model. Each line of
 * standard input is a request's JSON with a list of `texts`, and gets a line in return: its
 * `error`, or for each text whether it is `allowed`, its `tokens`, and the CPU microseconds that
 * its masks took in all and at worst. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/grammar/matcher.h"
#include "lib/text/tokenizer.h"
#include "router/grammar/constraint.h"

struct bench {
    struct tokenizer *tokenizer;
    struct matcher_pool *pool;
    struct answer_frame frame;
    uint32_t stop_token, *mask;
};

/* Other work on the machine does not count. */
static uint64_t cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

static json_t *follow_text(struct bench *b, const struct buf *grammar, const json_t *text) {
    struct error err = {0};
    struct token_list tokens = {0};
    tokenizer_encode(b->tokenizer, json_string_value(text), json_string_length(text),
                     (struct encode_options){0}, &tokens, &err);
    struct matcher *m = matcher_new(b->pool, grammar->data, grammar->len, &err);
    bool allowed = err.code == ST_OK;
    uint64_t all_ns = 0, worst_ns = 0;
    for (size_t i = 0; allowed && i <= tokens.len; i++) {
        uint32_t token = i < tokens.len ? (uint32_t)tokens.ids[i] : b->stop_token;
        uint64_t start = cpu_ns();
        allowed = matcher_mask(m, b->mask, &err) == ST_OK &&
                  b->mask[token / 32] >> token % 32 & 1 && matcher_advance(m, token, &err) == ST_OK;
        uint64_t ns = cpu_ns() - start;
        all_ns += ns;
        worst_ns = MAX(worst_ns, ns);
    }
    matcher_free(m);
    free(tokens.ids);
    return json_pack("{sbsIsfsfss*}", "allowed", allowed, "tokens", (json_int_t)tokens.len + 1,
                     "us", (double)all_ns / 1e3, "worst_us", (double)worst_ns / 1e3, "error",
                     err.code ? err.text : NULL);
}

static json_t *follow(struct bench *b, const json_t *request) {
    struct error err = {0};
    struct constraint c = {0};
    struct buf grammar = {0};
    uint64_t start = cpu_ns();
    constraint_read(&(struct fields){.object = request, .err = &err}, &c);
    if (err.code == ST_OK)
        constraint_compile(&c, &b->frame, &grammar, &err);
    json_t *texts = json_object_get(request, "texts"), *results = json_array();
    json_t *reply =
        json_pack("{sfsIsoss*}", "compile_us", (double)(cpu_ns() - start) / 1e3, "bytes",
                  (json_int_t)grammar.len, "texts", results, "error", err.code ? err.text : NULL);
    for (size_t i = 0; err.code == ST_OK && i < json_array_size(texts); i++)
        json_array_append_new(results, follow_text(b, &grammar, json_array_get(texts, i)));
    buf_free(&grammar);
    return reply;
}

int main(int argc, char **argv) {
    struct error err = {.text = "usage: follow DIR"};
    struct bench b = {.frame = {-1, -1, -1, -1, -1, -1, CALL_SYNTAX_NONE, &b.stop_token, 1}};
    if (argc != 2 || !(b.tokenizer = tokenizer_load(argv[1], &err))) {
        fprintf(stderr, "%s\n", err.text);
        return 1;
    }
    b.stop_token = (uint32_t)tokenizer_size(b.tokenizer);
    b.mask = xcalloc(b.stop_token / 32 + 1, sizeof *b.mask);
    struct buf vocabulary = {0};
    constraint_vocabulary(b.tokenizer, b.stop_token + 1, &b.frame, &vocabulary);
    uint64_t start = cpu_ns();
    b.pool = matcher_pool_new(vocabulary.data, vocabulary.len, b.stop_token + 1, &err);
    fprintf(stderr, "%zu bytes of vocabulary, laid out in %.1f ms\n", vocabulary.len,
            1e3 * clock_seconds(cpu_ns() - start));
    for (json_t *request;
         (request = json_loadf(stdin, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL));) {
        json_t *reply = follow(&b, request);
        json_dumpf(reply, stdout, JSON_REAL_PRECISION(6));
        putchar('\n');
        json_decref(reply);
        json_decref(request);
    }
    matcher_pool_free(b.pool);
    buf_free(&vocabulary);
    tokenizer_free(b.tokenizer);
    free(b.mask);
    return 0;
}
