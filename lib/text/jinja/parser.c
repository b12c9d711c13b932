/* Parses statements. */
#include "lib/text/jinja/parser.h"

enum { MAX_NAMES = 4096 };

bool parser_sees(const struct parser *p, const char *text) {
    return p->token->kind != T_TEXT && span_is(p->token->text, text);
}

bool parser_take(struct parser *p, const char *text) {
    bool seen = parser_sees(p, text);
    p->token += seen;
    return seen;
}

void parser_expect(struct parser *p, const char *text) {
    if (!parser_take(p, text))
        parser_fail(p, "expected '%s', not '%.*s'", text, SPAN_ARGS(p->token->text));
}

struct span parser_name(struct parser *p) {
    if (p->token->kind != T_NAME)
        parser_fail(p, "expected a name, not '%.*s'", SPAN_ARGS(p->token->text));
    return p->token++->text;
}

struct node *parser_node(struct parser *p, enum node_kind kind, struct node *a) {
    p->job->line = p->token->line;
    struct node *node = job_alloc(p->job, 1, sizeof *node);
    *node = (struct node){.kind = kind, .line = p->token->line, .a = a};
    return node;
}

size_t parser_slot(struct parser *p, struct span name) {
    struct program *program = p->program;
    for (size_t slot = 0; slot < program->n_names; slot++)
        if (span_equal(program->names[slot], name))
            return slot;
    if (program->n_names == MAX_NAMES)
        parser_fail(p, "there are more than %d variables", MAX_NAMES);
    program->names = job_extend(p->job, program->names, program->n_names, sizeof name);
    program->names[program->n_names] = name;
    return program->n_names++;
}

static struct node *parse_body(struct parser *p);

static void expect_end(struct parser *p, const char *tag) {
    if (p->token->kind == T_END)
        parser_fail(p, "'%s' is missing", tag);
    parser_expect(p, tag);
}

/* The body of a tag, which starts with that tag's close. */
static struct node *parse_block(struct parser *p) {
    parser_take(p, ":");
    parser_expect(p, "%}");
    return parse_body(p);
}

/* A body with variables of its own, which no "break" may leave. */
static struct node *parse_capture(struct parser *p, struct node *capture, const char *end_tag) {
    int loops = p->loops;
    p->loops = 0;
    p->scopes++;
    capture->b = parse_block(p);
    p->scopes--;
    p->loops = loops;
    expect_end(p, end_tag);
    return capture;
}

static struct node *parse_target(struct parser *p) {
    if (parser_take(p, "(")) {
        job_enter(p->job);
        struct node *inner = parse_tuple(p, parse_target);
        job_leave(p->job);
        parser_expect(p, ")");
        return inner;
    }
    struct node *node = parse_variable(p);
    if (parser_take(p, ".")) {
        node = parser_node(p, N_ATTRIBUTE, node);
        node->name = parser_name(p);
    }
    return node;
}

static struct node *parse_if(struct parser *p) {
    struct node *first = NULL, **link = &first;
    p->conditions++;
    do {
        *link = parser_node(p, N_IF, parse_tuple(p, parse_or));
        (*link)->b = parse_block(p);
        link = &(*link)->c;
    } while (parser_take(p, "elif"));
    if (parser_take(p, "else"))
        *link = parse_block(p);
    p->conditions--;
    expect_end(p, "endif");
    return first;
}

static struct node *parse_for(struct parser *p) {
    struct node *node = parser_node(p, N_FOR, NULL);
    node->list = parse_tuple(p, parse_target);
    parser_expect(p, "in");
    node->a = parse_tuple(p, parse_or);
    if (parser_take(p, "if"))
        node->d = parse_expression(p);
    p->scopes++;
    p->loops++;
    node->b = parse_block(p);
    p->loops--;
    if (parser_take(p, "else"))
        node->c = parse_block(p);
    p->scopes--;
    expect_end(p, "endfor");
    return node;
}

/* Filters, the first perhaps without its bar, and then the body that they apply to. */
static struct node *parse_filtered_body(struct parser *p, bool filtered, const char *end_tag) {
    struct node *capture = parser_node(p, N_CAPTURE, NULL), *value = capture;
    for (; filtered || parser_take(p, "|"); filtered = false)
        value = parse_filter(p, value);
    parse_capture(p, capture, end_tag);
    return value;
}

static struct node *parse_set(struct parser *p) {
    struct node *node = parser_node(p, N_SET, NULL);
    node->list = parse_tuple(p, parse_target);
    node->a = parser_take(p, "=") ? parse_tuple(p, parse_expression)
                                  : parse_filtered_body(p, false, "endset");
    return node;
}

static struct node *parse_parameter(struct parser *p) {
    struct node *node = parse_variable(p);
    if (parser_take(p, "="))
        node->a = parse_expression(p);
    return node;
}

static struct node *parse_macro(struct parser *p) {
    if (p->scopes > 0)
        parser_fail(p, "a macro inside a loop, a block or a macro is not supported");
    struct node *node = parse_variable(p);
    node->kind = N_MACRO;
    parser_expect(p, "(");
    node->list = parse_items(p, ")", parse_parameter);
    return parse_capture(p, node, "endmacro");
}

/* From a tag's name up to, but not including, the close of its last tag. */
static struct node *parse_statement(struct parser *p) {
    struct span tag = parser_name(p);
    if (span_is(tag, "if"))
        return parse_if(p);
    if (span_is(tag, "for"))
        return parse_for(p);
    if (span_is(tag, "set"))
        return parse_set(p);
    if (span_is(tag, "macro"))
        return parse_macro(p);
    if (span_is(tag, "filter"))
        return parser_node(p, N_PRINT, parse_filtered_body(p, true, "endfilter"));
    if (span_is(tag, "generation"))
        return parser_node(p, N_PRINT, parse_filtered_body(p, false, "endgeneration"));
    if (!span_is(tag, "break") && !span_is(tag, "continue"))
        parser_fail(p, "the tag '%.*s' is not supported", SPAN_ARGS(tag));
    if (p->loops == 0)
        parser_fail(p, "'%.*s' is outside a loop", SPAN_ARGS(tag));
    return parser_node(p, span_is(tag, "break") ? N_BREAK : N_CONTINUE, NULL);
}

static bool ends_body(const struct parser *p) {
    return parser_sees(p, "else") || parser_sees(p, "elif") ||
           span_starts_with(p->token->text, span_of("end"));
}

/* Stops at the end, or at the name of a tag that ends a body. */
static struct node *parse_body(struct parser *p) {
    struct node *first = NULL;
    job_enter(p->job);
    for (struct node **link = &first; p->token->kind != T_END; link = &(*link)->next) {
        const struct token *token = p->token++;
        if (token->kind == T_TEXT) {
            *link = parser_node(p, N_PRINT, parser_node(p, N_LITERAL, NULL));
            (*link)->a->value = STRING(token->text);
        } else if (token->kind == T_OPEN_PRINT) {
            *link = parser_node(p, N_PRINT, parse_tuple(p, parse_expression));
            parser_expect(p, "}}");
        } else if (ends_body(p)) {
            break;
        } else {
            *link = parse_statement(p);
            parser_expect(p, "%}");
        }
    }
    job_leave(p->job);
    return first;
}

void program_parse(struct program *program, struct job *job, struct span source) {
    struct parser p = {.job = job, .program = program, .token = lex(job, source)};
    parser_slot(&p, span_of("loop"));
    program->body = parse_body(&p);
    if (p.token->kind != T_END)
        parser_fail(&p, "'%.*s' has nothing to end", SPAN_ARGS(p.token->text));
}
