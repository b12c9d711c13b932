/* request.h: the one form that every dialect's request takes, and the readers that fill it.
 *
 * A request is read on one thread of a pool and then belongs to the loop. Readers that take
 * `struct fields` report through its error, as json.h describes. */
#pragma once

#include "lib/options/router.h"
#include "router/api/branch.h"
#include "router/api/downloads.h"
#include "router/api/json_body.h"

enum { REQUEST_ID_BYTES = 129 };

/* What is served. Read-only, so any thread may use it. */
struct service {
    const struct router_options *options;
    const struct prompt_builder *builder;
    const struct prompt_model *model;
    const char *name; /* in the API */
    const char *root; /* MODEL as given */
    const char *fingerprint;
    uint32_t max_images;
    bool prefix_caching;
    Pb__Vocabulary vocabulary;       /* for grammars */
    const char *no_generation;       /* why the model cannot write text; NULL if it can */
    struct decision_model *decision; /* NULL unless /v1/systemone is served */
};

struct request {
    const struct service *service;
    char id[REQUEST_ID_BYTES];
    uint32_t max_model_len;

    json_t *json;                /* the body, until the request has been read */
    struct prompt_request input; /* borrows from it */
    struct image_file *images;   /* kept to the end, so that any tile can be made again */
    uint32_t n_images;
    struct picture_limits *limits; /* of each image */
    uint32_t n_listed_read;        /* of the body's `images`, by a chat's parts */
    struct downloads downloads;
    struct prompt prompt;
    struct given_rows given; /* `data` is NULL unless the request brought its own rows */
    struct digest salt;      /* zeros without one */
    struct digest *contents; /* of each span */

    Pb__Submit settings; /* for struct job_spec; max_tokens is 0 for as many as fit */
    Pb__Sampling sampling;
    const char *max_tokens_field; /* if the client set the limit; a default just shrinks to fit */
    struct answer answer;         /* how each branch's begins */
    uint32_t n_choices;
    struct constraint constraint; /* borrows from the JSON */
    struct buf grammar;
    const char *reasoning_off_field; /* if the client turned reasoning off */
    char reasoning_budget_field[64]; /* empty unless it set a limit on reasoning */
    double reasoning_budget;
    json_t *tools;      /* that may be called, kept to type their arguments; or NULL */
    uint64_t call_name; /* random, for the ids of calls */

    struct branch *branches;
    size_t branches_capacity;
    uint32_t n_branches;

    void *state; /* the dialect's own, or NULL */
    void (*free_state)(void *state);
    /* If set, rewords the error of a picture that could not be decoded. On a cutting thread. */
    void (*explain_picture)(const struct request *r, uint32_t picture, struct error *err);

    bool stream, stream_usage, continuous_usage, return_token_ids, hide_reasoning;
};

/* Keeps the client's id if that is short, printable ASCII, and otherwise makes one. */
void request_name(char id[REQUEST_ID_BYTES], const char *given);
/* The request must not move afterwards. */
void request_init(struct request *r, const struct service *service, const char *id,
                  uint32_t max_model_len);
void request_free(struct request *r);

const struct chat_format *request_format(const struct request *r);
struct json_limits request_json_limits(const struct request *r);
/* Parses the body into r->json, checks its `model`, and sets *f to read it. */
enum status request_read_json(struct request *r, const char *body, size_t len, struct fields *f,
                              struct error *err);
/* Makes r->prompt, of at most max_tokens, from r->input and the images. */
enum status request_plan(struct request *r, uint32_t max_tokens, struct error *err);
/* For a prompt that leaves room: settles how long the answer may be. */
enum status request_fit_answer(struct request *r, struct error *err);
/* Both of those. */
enum status request_plan_generation(struct request *r, struct error *err);
/* One more than the prompt's largest position. */
uint32_t request_next_position(const struct request *r);
bool request_is_models_own_stop(const struct request *r, uint32_t token);

/* ---- content.c: hashing, so never on the loop ---- */

/* `cache_salt` and `prompt_cache_key`. */
void request_read_cache_fields(struct request *r, const struct fields *f);
/* For a planned request that still has its JSON: r->contents, the marks and the conversation. */
void request_name_content(struct request *r);
/* The tile's key in the embedding cache, from the digest of each of its bands. */
struct digest request_name_tile(const struct request *r, struct image_size size,
                                const struct digest *bands);

/* ---- branch.c: the first two hash, and need the JSON ---- */

/* Gives a planned request its n_choices branches, which differ only in their seeds. */
void request_branch_choices(struct request *r);
/* Moves the planned prompt to a new branch with no marks, so that another with the same pictures
 * can be planned. The pointer lasts until the next call. */
struct branch *request_branch_off(struct request *r);
void request_free_branches(struct request *r);

/* A prompt that branches share counts once. */
struct usage {
    uint32_t prompt_tokens, cached_tokens, cached_tiles, output_tokens, reasoning_tokens;
};
struct usage request_usage(const struct request *r);

/* ---- messages.c ---- */

/* `messages` with their pictures, and what steers the template and the image processor. */
void request_read_chat(struct request *r, const struct fields *f);

/* ---- pictures.c: one named by an http(s) URL has no bytes until downloads.h has run ---- */

/* Adds the picture of a message's part. False if the part's type is not a picture's. */
bool request_read_image_part(struct request *r, const struct fields *part);
/* After a chat's parts: fails if they left any of the body's `images`. */
void request_refuse_unread_images(const struct request *r, const struct fields *f);
/* `images`, a list of URLs. */
void request_read_images(struct request *r, const struct fields *f);
/* Adds a copy of an image file. */
enum status request_add_image(struct request *r, const void *data, size_t len, struct error *err);

/* ---- input.c ---- */

/* `prompt`, as text or token ids, and the `images` of its placeholders. */
void request_read_prompt(struct request *r, const struct fields *f);
/* The ids of a JSON array, which the caller frees. They must be in the vocabulary. */
uint32_t *request_read_ids(const struct request *r, const struct fields *f, const char *key,
                           const json_t *list);
/* Whether the value is this string, with nothing after a NUL in it. */
bool request_is_word(const json_t *value, const char *word);

/* ---- embeds.c ---- */

/* Makes r->prompt and r->given from a safetensors file, of which nothing is kept. Once. */
enum status request_read_embeds(struct request *r, const void *file, size_t len, struct error *err);

/* ---- settings.c ---- */

/* Sampling and stopping, under their OpenAI and vLLM names. */
void request_read_settings(struct request *r, const struct fields *f);
/* If it is there, this field is the token limit, over any that was read before. */
void request_read_max_tokens(struct request *r, const struct fields *f, const char *key);
/* Biases a token so far down that it is not sampled. */
enum status request_ban_token(struct request *r, uint32_t token, struct error *err);

/* ---- steering.c: for a planned request that still has its JSON ---- */

/* Compiles r->constraint, for an answer that is all text. */
enum status request_shape_text(struct request *r, struct error *err);
/* The same for a chat, whose answer is then sorted into a message. */
enum status request_shape_message(struct request *r, struct error *err);

/* ---- unsupported.c ---- */

/* A route honours the fields of one kind and of those before it. */
enum field_kind { FIELDS_PLAIN, FIELDS_OPENAI, FIELDS_CHAT, FIELDS_UNBUILT };

/* Fails for any other field that would change the answer. */
void request_refuse_unsupported(const struct request *r, const struct fields *f,
                                enum field_kind honoured);
/* The same where there is only a prompt. */
void request_refuse_unsupported_input(const struct fields *f, enum field_kind honoured);
/* Whether those look at this field. */
bool request_may_be_unsupported(const char *key);
/* A limit on the tokens of reasoning fails only if it could be reached, which is known once the
 * prompt is planned and the answer's limit settled. */
void request_note_reasoning_budget(struct request *r, const struct fields *f, const char *key);
enum status request_refuse_reasoning_budget(const struct request *r, struct error *err);
