/* Parses expressions by recursive descent, with Jinja's precedence. */
#include "lib/base/macros.h"
#include "lib/text/jinja/parser.h"

static struct node *literal(struct parser *p, struct value value) {
    struct node *node = parser_node(p, N_LITERAL, NULL);
    node->value = value;
    return node;
}

static struct node *binary(struct parser *p, enum op op, struct node *a, struct node *b) {
    struct node *node = parser_node(p, N_BINARY, a);
    node->op = op;
    node->b = b;
    return node;
}

struct node *parse_variable(struct parser *p) {
    struct node *node = parser_node(p, N_VARIABLE, NULL);
    node->name = parser_name(p);
    node->slot = parser_slot(p, node->name);
    return node;
}

struct node *parse_items(struct parser *p, const char *close,
                         struct node *(*parse_item)(struct parser *p)) {
    struct node *first = NULL;
    for (struct node **link = &first; !parser_sees(p, close);) {
        for (*link = parse_item(p); *link;)
            link = &(*link)->next;
        if (!parser_take(p, ","))
            break;
    }
    parser_expect(p, close);
    return first;
}

static struct node *parse_entry(struct parser *p) {
    struct node *key = parse_expression(p);
    parser_expect(p, ":");
    key->next = parse_expression(p);
    return key;
}

static struct node *parse_argument(struct parser *p) {
    if (p->token->kind != T_NAME || !span_is(p->token[1].text, "="))
        return parse_expression(p);
    struct node *node = parser_node(p, N_NAMED, NULL);
    node->name = parser_name(p);
    parser_expect(p, "=");
    node->a = parse_expression(p);
    return node;
}

static struct node *parse_arguments(struct parser *p) {
    struct node *first = parse_items(p, ")", parse_argument);
    int count = 0;
    for (const struct node *node = first; node; node = node->next)
        if (++count > MAX_ARGS)
            parser_fail(p, "a call has more than %d arguments", MAX_ARGS);
    return first;
}

struct node *parse_tuple(struct parser *p, struct node *(*parse_item)(struct parser *p)) {
    struct node *last = parse_item(p);
    if (!parser_sees(p, ","))
        return last;
    struct node *tuple = parser_node(p, N_TUPLE, NULL);
    tuple->list = last;
    while (parser_take(p, ",") && p->token->kind != T_CLOSE && !parser_sees(p, ")"))
        last = last->next = parse_item(p);
    return tuple;
}

static struct node *parse_literal(struct parser *p) {
    bool string = p->token->value.kind == V_STRING;
    struct node *node = literal(p, p->token++->value);
    while (string && p->token->value.kind == V_STRING)
        node = binary(p, OP_ADD, node, literal(p, p->token++->value));
    return node;
}

static struct node *parse_primary(struct parser *p) {
    if (p->token->kind == T_LITERAL)
        return parse_literal(p);
    if (parser_take(p, "true") || parser_take(p, "True"))
        return literal(p, BOOL(true));
    if (parser_take(p, "false") || parser_take(p, "False"))
        return literal(p, BOOL(false));
    if (parser_take(p, "none") || parser_take(p, "None"))
        return literal(p, NONE);
    if (p->token->kind == T_NAME)
        return parse_variable(p);
    struct node *node;
    if (parser_take(p, "[")) {
        node = parser_node(p, N_LIST, NULL);
        node->list = parse_items(p, "]", parse_expression);
    } else if (parser_take(p, "{")) {
        node = parser_node(p, N_DICT, NULL);
        node->list = parse_items(p, "}", parse_entry);
    } else if (parser_take(p, "(")) {
        node =
            parser_sees(p, ")") ? parser_node(p, N_TUPLE, NULL) : parse_tuple(p, parse_expression);
        parser_expect(p, ")");
    } else {
        parser_fail(p, "expected a value, not '%.*s'", SPAN_ARGS(p->token->text));
    }
    return node;
}

static struct node *parse_bound(struct parser *p) {
    return parser_sees(p, ":") || parser_sees(p, "]") ? literal(p, NONE) : parse_expression(p);
}

static struct node *parse_subscript(struct parser *p, struct node *object) {
    struct node *node = parser_node(p, N_ITEM, object);
    node->b = parser_sees(p, ":") ? literal(p, NONE) : parse_expression(p);
    if (parser_take(p, ":")) {
        node->kind = N_SLICE;
        node->list = node->b;
        node->list->next = parse_bound(p);
        node->list->next->next = parser_take(p, ":") ? parse_bound(p) : literal(p, NONE);
    }
    parser_expect(p, "]");
    return node;
}

static struct node *parse_postfix(struct parser *p, struct node *node) {
    for (;;) {
        if (parser_take(p, "[")) {
            node = parse_subscript(p, node);
        } else if (parser_take(p, "(")) {
            node = parser_node(p, N_CALL, node);
            node->list = parse_arguments(p);
        } else if (!parser_take(p, ".")) {
            return node;
        } else if (p->token->value.kind == V_INT) {
            node = parser_node(p, N_ITEM, node);
            node->b = parse_literal(p);
        } else {
            node = parser_node(p, N_ATTRIBUTE, node);
            node->name = parser_name(p);
        }
    }
}

/* As in Jinja, an unknown name under a condition fails only the renderings that reach it. */
static struct node *parse_builtin(struct parser *p, enum node_kind kind, struct node *input) {
    struct node *node = parser_node(p, kind, input);
    node->name = parser_name(p);
    node->builtin = kind == N_TEST ? builtin_find(tests, node->name) : filter_find(node->name);
    if (!node->builtin && p->conditions == 0)
        parser_fail(p, "the %s '%.*s' is not supported", kind == N_TEST ? "test" : "filter",
                    SPAN_ARGS(node->name));
    return node;
}

struct node *parse_filter(struct parser *p, struct node *input) {
    struct node *node = parse_builtin(p, N_FILTER, input);
    if (parser_take(p, "("))
        node->list = parse_arguments(p);
    return node;
}

static struct node *parse_test(struct parser *p, struct node *input) {
    bool negated = parser_take(p, "not");
    struct node *node = parse_builtin(p, N_TEST, input);
    bool word = p->token->kind == T_NAME && !parser_sees(p, "else") && !parser_sees(p, "or") &&
                !parser_sees(p, "and");
    if (parser_take(p, "("))
        node->list = parse_arguments(p);
    else if (word || p->token->kind == T_LITERAL || parser_sees(p, "[") || parser_sees(p, "{"))
        node->list = parse_postfix(p, parse_primary(p));
    return negated ? parser_node(p, N_NOT, node) : node;
}

static struct node *parse_signed(struct parser *p) {
    int sign = parser_take(p, "-") ? -1 : parser_take(p, "+");
    job_enter(p->job);
    struct node *node = sign ? parse_signed(p) : parse_postfix(p, parse_primary(p));
    job_leave(p->job);
    /* Multiplying keeps the sign of a zero, and subtracting refuses what is not a number. */
    return sign ? binary(p, OP_SUBTRACT, binary(p, OP_MULTIPLY, node, literal(p, INT(sign))),
                         literal(p, INT(0)))
                : node;
}

static struct node *parse_filtered(struct parser *p) {
    for (struct node *node = parse_signed(p);;) {
        if (parser_take(p, "|"))
            node = parse_filter(p, node);
        else if (parser_take(p, "is"))
            node = parse_test(p, node);
        else
            return node;
    }
}

/* From the loosest to the tightest. */
enum level { L_OR, L_AND, L_NOT, L_COMPARE, L_SUM, L_CONCATENATE, L_PRODUCT, L_POWER, L_FILTER };

static bool take_operator(struct parser *p, enum level level, enum op *op) {
    static const struct {
        const char *text;
        enum level level;
    } operators[] = {
        [OP_ADD] = {"+", L_SUM},
        [OP_SUBTRACT] = {"-", L_SUM},
        [OP_MULTIPLY] = {"*", L_PRODUCT},
        [OP_DIVIDE] = {"/", L_PRODUCT},
        [OP_FLOOR_DIVIDE] = {"//", L_PRODUCT},
        [OP_MODULO] = {"%", L_PRODUCT},
        [OP_POWER] = {"**", L_POWER},
        [OP_CONCATENATE] = {"~", L_CONCATENATE},
        [OP_EQUAL] = {"==", L_COMPARE},
        [OP_NOT_EQUAL] = {"!=", L_COMPARE},
        [OP_LESS] = {"<", L_COMPARE},
        [OP_LESS_EQUAL] = {"<=", L_COMPARE},
        [OP_GREATER] = {">", L_COMPARE},
        [OP_GREATER_EQUAL] = {">=", L_COMPARE},
        [OP_IN] = {"in", L_COMPARE},
        [OP_NOT_IN] = {"not", L_COMPARE},
        [OP_AND] = {"and", L_AND},
        [OP_OR] = {"or", L_OR},
    };
    for (*op = 0; *op < COUNT_OF(operators); ++*op) {
        if (operators[*op].level != level || !parser_take(p, operators[*op].text))
            continue;
        if (*op == OP_NOT_IN)
            parser_expect(p, "in");
        return true;
    }
    return false;
}

static struct node *parse_level(struct parser *p, enum level level) {
    if (level == L_FILTER)
        return parse_filtered(p);
    if (level == L_NOT && parser_take(p, "not")) {
        job_enter(p->job);
        struct node *negation = parser_node(p, N_NOT, parse_level(p, L_NOT));
        job_leave(p->job);
        return negation;
    }
    struct node *node = parse_level(p, level + 1), *right = NULL;
    for (enum op op; take_operator(p, level, &op);) {
        struct node *middle = right;
        right = parse_level(p, level + 1);
        /* a < b < c is a < b and b < c. */
        node = level == L_COMPARE && middle ? binary(p, OP_AND, node, binary(p, op, middle, right))
                                            : binary(p, op, node, right);
    }
    return node;
}

struct node *parse_or(struct parser *p) {
    return parse_level(p, L_OR);
}

struct node *parse_expression(struct parser *p) {
    job_enter(p->job);
    struct node *node = parse_or(p);
    while (parser_take(p, "if")) {
        struct node *choice = parser_node(p, N_CHOICE, parse_or(p));
        choice->b = node;
        choice->c = parser_take(p, "else") ? parse_expression(p)
                                           : literal(p, UNDEFINED(span_of("the missing 'else'")));
        node = choice;
    }
    job_leave(p->job);
    return node;
}
