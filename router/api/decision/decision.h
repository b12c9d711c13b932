/* decision.h: one request to /v1/systemone, as its contract, its prompts and its answers see it.
 * It is its request's `state`, and belongs to that request's thread. Nothing here does I/O. */
#pragma once

#include "lib/text/pyjson.h"
#include "lib/text/tokenizer.h"
#include "router/api/decision/model.h"

#define DECISION_PICTURE "<|vision_start|><|image_pad|><|vision_end|>"

enum { DECISION_MOST_ASPECT = 200 };

enum question_type { QUESTION_CHOICE, QUESTION_NOUL, QUESTION_SCORE, N_QUESTION_TYPES };
extern const char *const question_types[N_QUESTION_TYPES];

/* Holds what its answer needs, so that the body's document need not outlive the reading. */
struct question {
    enum question_type type;
    uint32_t n_options;
    struct buf keys;   /* of its options: JSON strings, with a NUL after each */
    struct buf legend; /* of a score: a JSON object */
    struct buf tail;   /* its prompt after the request's head, until it is asked */
    struct buf entry;  /* its member of "answers": the ID, and in the end the answer */
    Pb__Readout readout;
};

struct decision {
    const struct decision_model *model;
    struct request *request;
    struct error *err;
    struct pyjson *document;
    struct buf head; /* how every prompt begins. It ends where a token must. */

    struct question *questions;
    size_t n_questions;
    struct question **asked;   /* by branch */
    struct token_list tokens;  /* of the prompt in hand, with one placeholder a picture */
    size_t head_tokens;        /* of them; SIZE_MAX if they are past counting */
    size_t most_counted;       /* where the last counting was to stop */
    uint32_t n_sound_pictures; /* as far as their headers show */
    struct prompt pictures;    /* with no text. A header can be megabytes, so each is read once */
    uint32_t shared_tokens;    /* how many all of the asked prompts begin with */
    uint64_t input_tokens;

    struct buf why;   /* the words of a refusal, which may be too long for `err` */
    bool why_is_json; /* and not words */
    bool malformed;   /* a refusal is a 400, and not a 422 */
};

struct contract {
    const char *name;
    /* Checks the body, and asks its questions. */
    enum status (*read)(struct decision *d, struct span body);
    /* Rewords the decoder's complaint about a picture. Any thread. */
    void (*explain_damage)(struct image_file file, uint32_t index, struct error *err);
    bool reads_state; /* as text */
    bool renormalizes;
    const char *failure; /* for logits that are not finite; NULL if those fail only one answer */
};

extern const struct contract d3_contract, cua_text_contract, cua_screenshot_contract;

/* ---- route.c ---- */

/* Ends the words in d->why with these, and returns ST_INVALID. */
enum status decision_refuse(struct decision *d, const char *fmt, ...)
    __attribute__((format(printf, 2, 3)));
/* Parses the body into d->document, and leaves only the reason in d->err if it cannot. */
enum status decision_parse(struct decision *d, struct span body, bool strict);

/* ---- questions.c ---- */

/* One for each member of the object. ST_TOO_LARGE if they cannot fit --max-decision-tokens. */
enum status questions_open(struct decision *d, const struct value *object);
void questions_free(struct decision *d);
void question_add_option(struct question *q, struct span key);
/* The longest prompt that may be asked. */
uint32_t questions_limit(const struct decision_model *m, uint32_t max_model_len);

struct prompt_length {
    bool fits;
    char words[32]; /* the number, or "more than" one if it is past counting */
};

/* Once the head and the pictures are complete, and before the first question is asked. */
enum status questions_begin(struct decision *d);
/* Makes a branch of the question if its prompt fits. */
enum status question_ask(struct decision *d, struct question *q, struct prompt_length *length);

/* ---- answers.c: each completes q->entry ---- */

void answer_with_error(struct question *q, const char *error, const char *message);
void answer_with_probabilities(struct question *q, const float *probabilities, bool renormalize);
/* False, with nothing written, if they give no probabilities. */
bool answer_with_logits(struct question *q, const struct decision_model *m, const float *logits);

/* ---- pictures.c ---- */

/* Adds the request's next picture, if the text is base64 by the letter of RFC 4648. ST_INVALID,
 * with nothing recorded, if it is not; ST_TOO_LARGE, in d->err, for a limit of the server's. */
enum status pictures_add(struct decision *d, struct span base64);
/* Pillow's name for the file's format, or NULL if Pillow does not know it. */
const char *pictures_format(struct image_file file);
/* Decodes the request's first `count` pictures, or as many as is cheap, and fails with the
 * contract's words for the first that is damaged. Any thread. */
enum status pictures_check(const struct request *r, uint32_t count, struct error *err);
/* For request.explain_picture. */
void pictures_explain(const struct request *r, uint32_t picture, struct error *err);
