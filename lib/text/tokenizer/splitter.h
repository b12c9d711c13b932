/* splitter.h: the "pre_tokenizer" of a tokenizer.json, which cuts text into the words that BPE
 * merges within: Split, Digits, ByteLevel and Metaspace. Starts as {0}; read-only once loaded, and
 * borrows strings from the JSON. */
#pragma once

#include "lib/text/tokenizer/pattern.h"
#include "lib/text/tokenizer/steps.h"

enum split_behavior {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS,
};

/* Each kind of step is some of: respell the spaces, put one in front, cut at a pattern. */
struct split_step {
    struct span space;
    enum { PREFIX_NEVER, PREFIX_FIRST, PREFIX_ALWAYS } prefix;
    struct pattern pattern;
    enum split_behavior behavior;
    bool invert;
};

struct splitter {
    struct split_step steps[MAX_STEPS];
    size_t n_steps;
    bool byte_level;
};

/* One thread's use of a splitter. Set the first two fields and leave the rest zero. */
struct splitting {
    enum status (*take_word)(void *context, struct span word); /* a failure ends the splitting */
    void *context;
    pcre2_match_data *match;
    struct marked respelt[MAX_STEPS];
};

void splitter_load(struct splitter *s, const struct fields *root);
void splitter_free(struct splitter *s);
/* Hands over the words in order. `first` says that the text begins the whole input. */
enum status splitter_run(const struct splitter *s, struct span text, bool first,
                         struct splitting *run);
void splitting_free(struct splitting *run);
