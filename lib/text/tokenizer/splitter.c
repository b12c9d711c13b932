#include "lib/text/tokenizer/splitter.h"

#include "lib/base/macros.h"
#include "lib/text/tokenizer/normalizer.h"

static const char gpt2_words[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

/* The index of the field's value in `names`, the first of which is the default. */
static int read_choice(const struct fields *f, const char *key, const char *const *names) {
    const char *value = fields_string(f, key, names[0]);
    for (int i = 0; names[i]; i++)
        if (strcmp(value, names[i]) == 0)
            return i;
    fields_fail(f, key, "'%s' is not supported", value);
    return 0;
}

static void set_pattern(struct split_step *step, const struct fields *f, const char *source,
                        bool literal) {
    struct error why;
    if (pattern_compile(&step->pattern, source, literal, &why) != ST_OK)
        fields_fail(f, "pattern", "cannot be used: %s", why.text);
}

static void read_split(struct split_step *step, const struct fields *f) {
    static const char *const behaviors[] = {"Isolated",       "Removed",    "MergedWithPrevious",
                                            "MergedWithNext", "Contiguous", NULL};
    struct fields pattern = fields_child(f, "pattern");
    const char *regex = fields_string(&pattern, "Regex", NULL);
    set_pattern(step, f, regex ? regex : fields_string(&pattern, "String", ""), !regex);
    step->behavior = read_choice(f, "behavior", behaviors);
    step->invert = fields_bool(f, "invert", false);
}

static void read_metaspace(struct split_step *step, const struct fields *f) {
    static const char *const schemes[] = {"always", "first", "never", NULL};
    step->space = span_of(fields_string(f, "replacement", "\u2581"));
    step->prefix = PREFIX_ALWAYS - read_choice(f, "prepend_scheme", schemes);
    if (!fields_bool(f, "add_prefix_space", true))
        step->prefix = PREFIX_NEVER;
    step->behavior = SPLIT_MERGED_WITH_NEXT;
    if (fields_bool(f, "split", true))
        set_pattern(step, f, step->space.text, true);
}

static bool read_step(void *target, const char *type, const struct fields *f) {
    struct splitter *s = target;
    struct split_step *step = &s->steps[s->n_steps++];
    step->space = span_of(" ");
    if (s->byte_level) {
        fields_fail(f, "type", "'%s' is not supported after ByteLevel", type);
    } else if (strcmp(type, "Split") == 0) {
        read_split(step, f);
    } else if (strcmp(type, "Metaspace") == 0) {
        read_metaspace(step, f);
    } else if (strcmp(type, "Digits") == 0) {
        set_pattern(step, f, fields_bool(f, "individual_digits", false) ? "\\p{N}" : "\\p{N}+",
                    false);
    } else if (strcmp(type, "ByteLevel") == 0) {
        s->byte_level = true;
        step->prefix = fields_bool(f, "add_prefix_space", true) ? PREFIX_ALWAYS : PREFIX_NEVER;
        if (fields_bool(f, "use_regex", true))
            set_pattern(step, f, gpt2_words, false);
    } else {
        return false;
    }
    return true;
}

void splitter_load(struct splitter *s, const struct fields *root) {
    steps_read(root, "pre_tokenizer", "pretokenizers", read_step, s);
}

void splitter_free(struct splitter *s) {
    for (size_t i = 0; i < s->n_steps; i++)
        pattern_free(&s->steps[i].pattern);
}

/* One step at work on one piece of text. */
struct cutting {
    const struct splitter *splitter;
    struct splitting *run;
    size_t step;
    struct span text;
    bool first;
    size_t begin, end; /* the piece that waits to see whether the next joins it */
    bool matched;
};

static enum status run_step(struct cutting c);

static enum status hand_on(const struct cutting *c, size_t begin, size_t end) {
    return run_step((struct cutting){.splitter = c->splitter,
                                     .run = c->run,
                                     .step = c->step + 1,
                                     .text = span_cut(c->text, begin, end),
                                     .first = c->first && begin == 0});
}

static enum status release(struct cutting *c) {
    size_t begin = c->begin;
    c->begin = c->end;
    if (c->matched && c->splitter->steps[c->step].behavior == SPLIT_REMOVED)
        return ST_OK;
    return hand_on(c, begin, c->end);
}

/* Takes the text up to `end`, which either is a match or lies between two. */
static enum status advance(struct cutting *c, size_t end, bool is_match) {
    const struct split_step *step = &c->splitter->steps[c->step];
    bool matched = is_match != step->invert;
    bool joins = (step->behavior == SPLIT_MERGED_WITH_PREVIOUS && matched && !c->matched) ||
                 (step->behavior == SPLIT_MERGED_WITH_NEXT && !matched && c->matched) ||
                 (step->behavior == SPLIT_CONTIGUOUS && matched == c->matched);
    if (!joins)
        TRY(release(c));
    c->end = end;
    c->matched = matched;
    return ST_OK;
}

static struct span respell(const struct split_step *step, struct span text, bool first,
                           struct marked *out) {
    struct span space = span_of(" ");
    bool prefix = (step->prefix == PREFIX_ALWAYS || (step->prefix == PREFIX_FIRST && first)) &&
                  !span_starts_with(text, space) && !span_starts_with(text, step->space);
    if (!prefix && span_equal(step->space, space))
        return text;
    marked_truncate(out, 0);
    if (prefix)
        span_append(out, step->space);
    replace_all(text, space, step->space, out);
    return span_of_marked(out);
}

static enum status run_step(struct cutting c) {
    if (c.text.len == 0)
        return ST_OK;
    if (c.step == c.splitter->n_steps)
        return c.run->take_word(c.run->context, c.text);
    const struct split_step *step = &c.splitter->steps[c.step];
    c.text = respell(step, c.text, c.first, &c.run->respelt[c.step]);
    if (!step->pattern.code)
        return hand_on(&c, 0, c.text.len);

    struct search search = {.text = c.text, .data = c.run->match};
    enum status status;
    while ((status = pattern_next(&step->pattern, &search)) == ST_OK) {
        if (search.begin > c.end)
            TRY(advance(&c, search.begin, false));
        TRY(advance(&c, search.end, true));
    }
    if (status != ST_NOT_FOUND)
        return status;
    if (c.end < c.text.len)
        TRY(advance(&c, c.text.len, false));
    return release(&c);
}

enum status splitter_run(const struct splitter *s, struct span text, bool first,
                         struct splitting *run) {
    if (!run->match)
        run->match = pcre2_match_data_create(1, NULL);
    if (!run->match)
        return ST_NO_MEMORY;
    return run_step((struct cutting){.splitter = s, .run = run, .text = text, .first = first});
}

void splitting_free(struct splitting *run) {
    pcre2_match_data_free(run->match);
    for (size_t i = 0; i < COUNT_OF(run->respelt); i++)
        marked_free(&run->respelt[i]);
}
