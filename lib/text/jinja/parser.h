/* parser.h: what the parsing of statements and of expressions share. Failures end the job. */
#pragma once

#include "lib/text/jinja/lexer.h"
#include "lib/text/jinja/syntax.h"

struct parser {
    struct job *job;
    struct program *program;
    const struct token *token;     /* the next one */
    int conditions, loops, scopes; /* how many of each enclose it */
};

#define parser_fail(p, ...)                                                                        \
    ((p)->job->line = (p)->token->line, job_fail((p)->job, ST_INVALID, __VA_ARGS__))

/* These three match a name, a symbol or a delimiter by its text. */
bool parser_sees(const struct parser *p, const char *text);
bool parser_take(struct parser *p, const char *text);
void parser_expect(struct parser *p, const char *text);
struct span parser_name(struct parser *p);
struct node *parser_node(struct parser *p, enum node_kind kind, struct node *a);
/* The slot of the variable with this name. */
size_t parser_slot(struct parser *p, struct span name);

struct node *parse_variable(struct parser *p);
struct node *parse_expression(struct parser *p);
/* An expression that stops before "if". */
struct node *parse_or(struct parser *p);
/* Items with commas between them, and perhaps after, up to and including `close`. */
struct node *parse_items(struct parser *p, const char *close,
                         struct node *(*parse_item)(struct parser *p));
/* One item, or a tuple of several. */
struct node *parse_tuple(struct parser *p, struct node *(*parse_item)(struct parser *p));
/* A filter's name and arguments, applied to `input`. */
struct node *parse_filter(struct parser *p, struct node *input);
