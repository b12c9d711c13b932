#include "lib/text/tokenizer/added.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"

/* Links are indices; 0 is none. */
struct trie_node {
    uint32_t child, sibling;
    char byte;
    bool ends;
    struct added_token token;
};

void added_insert(struct added_set *set, struct span spelling, struct added_token token) {
    if (spelling.len == 0)
        return;
    set->nodes =
        xgrow(set->nodes, &set->capacity, set->n_nodes + spelling.len + 1, sizeof *set->nodes);
    uint32_t *link = &set->roots[(uint8_t)spelling.text[0]];
    struct trie_node *node = NULL;
    for (size_t i = 0; i < spelling.len; i++, link = &node->child) {
        while (*link && set->nodes[*link].byte != spelling.text[i])
            link = &set->nodes[*link].sibling;
        if (!*link) {
            *link = (uint32_t)++set->n_nodes;
            set->nodes[*link] = (struct trie_node){.byte = spelling.text[i]};
        }
        node = &set->nodes[*link];
    }
    node->ends = true;
    node->token = token;
}

static const struct added_token *longest_at(const struct added_set *set, struct span text,
                                            size_t begin, size_t *end) {
    const struct added_token *found = NULL;
    uint32_t link = set->roots[(uint8_t)text.text[begin]];
    for (size_t at = begin; link && at < text.len;) {
        const struct trie_node *node = &set->nodes[link];
        if (node->byte != text.text[at]) {
            link = node->sibling;
            continue;
        }
        link = node->child;
        at++;
        if (node->ends && (!node->token.special || marks_allow_token(text.marks, begin, at))) {
            found = &node->token;
            *end = at;
        }
    }
    return found;
}

/* Letters, marks, decimal and letter numbers, connectors, the two joiners, enclosed letters. */
static bool is_word_char(uint32_t c) {
    utf8proc_category_t category = utf8proc_category((int32_t)c);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || c == 0x200C || c == 0x200D ||
           (c >= 0x24B6 && c <= 0x24E9) ||
           (c >= 0x1F130 && c <= 0x1F189 && (c - 0x1F130) % 32 < 26);
}

static bool stands_alone(struct span text, size_t begin, size_t end) {
    return (begin == 0 || !is_word_char(span_previous(text, &begin))) &&
           (end == text.len || !is_word_char(span_next(text, &end)));
}

bool added_next(const struct added_set *set, struct span text, struct added_match *match) {
    for (size_t begin = match->resume, end; set->n_nodes && begin < text.len; begin = end) {
        end = begin + 1;
        const struct added_token *token = longest_at(set, text, begin, &end);
        if (!token || (token->single_word && !stands_alone(text, begin, end)))
            continue;
        match->id = token->id;
        match->resume = end;
        /* The token before may have stripped the white space that this one is made of. */
        begin = MAX(begin, match->end);
        end = MAX(end, match->end);
        for (size_t at = begin;
             token->lstrip && at > match->end && is_white_space(span_previous(text, &at));)
            begin = at;
        for (size_t at = end;
             token->rstrip && at < text.len && is_white_space(span_next(text, &at));)
            end = at;
        match->begin = begin;
        match->end = end;
        return true;
    }
    return false;
}

void added_free(struct added_set *set) {
    free(set->nodes);
}
