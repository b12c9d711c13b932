/* Runs a compiled template. A loop's pass, a captured block and a macro's call each have variables
 * of their own, kept on one stack. A macro sees its own and the top level's. */
#include "lib/text/jinja/syntax.h"

struct local {
    size_t slot;
    struct value value;
};

struct run {
    struct vm *vm;
    struct value *globals; /* by slot */
    struct local *locals;
    size_t n_locals, capacity;
    size_t visible; /* where the running macro's locals start */
    size_t scope;   /* where the innermost scope's start; TOP_LEVEL outside all */
};

#define TOP_LEVEL SIZE_MAX

enum flow { FLOW_NEXT, FLOW_BREAK, FLOW_CONTINUE };

static struct value evaluate(struct run *r, const struct node *node);
static enum flow run_body(struct run *r, const struct node *node);

static struct value *find_local(struct run *r, size_t slot, size_t from) {
    for (size_t i = r->n_locals; i > from; i--)
        if (r->locals[i - 1].slot == slot)
            return &r->locals[i - 1].value;
    return NULL;
}

static void set_variable(struct run *r, size_t slot, struct value v) {
    struct value *held = r->scope == TOP_LEVEL ? &r->globals[slot] : find_local(r, slot, r->scope);
    if (held) {
        *held = v;
        return;
    }
    if (r->n_locals == r->capacity)
        r->locals = job_extend(&r->vm->job, r->locals, r->capacity++, sizeof *r->locals);
    r->locals[r->n_locals++] = (struct local){slot, v};
}

/* Returns what close_scope needs. */
static size_t open_scope(struct run *r) {
    size_t outer = r->scope;
    r->scope = r->n_locals;
    return outer;
}

static void close_scope(struct run *r, size_t outer) {
    r->n_locals = r->scope;
    r->scope = outer;
}

static void assign(struct run *r, const struct node *target, struct value v) {
    if (target->kind == N_VARIABLE) {
        set_variable(r, target->slot, v);
    } else if (target->kind == N_ATTRIBUTE) {
        struct value object = evaluate(r, target->a);
        if (object.kind != V_NAMESPACE)
            vm_refuse(r->vm, "only a namespace's attributes can be set, not those of", object);
        dict_set(r->vm, object.dict, STRING(target->name), v);
    } else {
        struct list items = value_items(r->vm, v);
        const struct node *part = target->list;
        size_t i = 0;
        for (; part && i < items.len; part = part->next)
            assign(r, part, items.items[i++]);
        if (part || i < items.len)
            vm_fail(r->vm, "cannot unpack %zu values here", items.len);
    }
}

static struct value capture(struct run *r, const struct node *body) {
    size_t start = vm_here(r->vm), outer = open_scope(r);
    run_body(r, body);
    close_scope(r, outer);
    return vm_take(r->vm, start);
}

static struct value call_macro(struct run *r, const struct node *macro, const struct call *call) {
    size_t visible = r->visible, outer = open_scope(r), used = 0, position = 0;
    r->visible = r->scope;
    for (const struct node *param = macro->list; param; param = param->next, position++) {
        const struct value *given = position < call->n_args
                                        ? &call->args[position]
                                        : dict_find(r->vm, &call->named, STRING(param->name));
        used += given != NULL;
        set_variable(r, param->slot,
                     given      ? *given
                     : param->a ? evaluate(r, param->a)
                                : UNDEFINED(param->name));
    }
    if (used < call->n_args + call->named.len)
        vm_fail(r->vm, "the macro '%.*s' does not take these arguments", SPAN_ARGS(macro->name));
    struct value text = capture(r, macro->b);
    close_scope(r, outer);
    r->visible = visible;
    return text;
}

/* Never inlined, so that only calls pay for the arguments' stack space. */
static __attribute__((noinline)) struct value evaluate_call(struct run *r,
                                                            const struct node *node) {
    struct value args[MAX_ARGS];
    struct call call = {.vm = r->vm, .self = evaluate(r, node->a), .args = args};
    for (const struct node *arg = node->list; arg; arg = arg->next) {
        if (arg->kind == N_NAMED)
            dict_set(r->vm, &call.named, STRING(arg->name), evaluate(r, arg->a));
        else
            args[call.n_args++] = evaluate(r, arg);
    }
    r->vm->job.line = node->line;
    if (node->builtin)
        return builtin_run(node->builtin, call);
    if (node->kind != N_CALL)
        vm_fail(r->vm, "the %s '%.*s' is not supported", node->kind == N_TEST ? "test" : "filter",
                SPAN_ARGS(node->name));
    struct value callee = call.self;
    if (callee.kind == V_MACRO)
        return call_macro(r, callee.macro, &call);
    if (callee.kind != V_FUNCTION)
        vm_refuse(r->vm, "cannot call", callee);
    call.self = callee.function.self ? *callee.function.self : NONE;
    return builtin_run(callee.function.builtin, call);
}

static struct value evaluate_container(struct run *r, const struct node *node) {
    struct list items = {0};
    for (const struct node *item = node->list; item; item = item->next)
        list_push(r->vm, &items, evaluate(r, item));
    if (node->kind != N_DICT)
        return LIST(node->kind == N_LIST ? V_LIST : V_TUPLE, items);
    struct value dict = dict_new(r->vm, V_DICT);
    for (size_t i = 0; i + 1 < items.len; i += 2)
        dict_set(r->vm, dict.dict, items.items[i], items.items[i + 1]);
    return dict;
}

/* The kinds that start by evaluating node->a. */
static struct value evaluate_operation(struct run *r, const struct node *node, struct value a) {
    switch (node->kind) {
    case N_ATTRIBUTE:
        return value_attribute(r->vm, a, node->name);
    case N_ITEM:
        return value_item(r->vm, a, evaluate(r, node->b));
    case N_SLICE: {
        struct value start = evaluate(r, node->list), stop = evaluate(r, node->list->next);
        return value_slice(r->vm, a, start, stop, evaluate(r, node->list->next->next));
    }
    case N_NOT:
        return BOOL(!value_truth(a));
    case N_CHOICE:
        return evaluate(r, value_truth(a) ? node->b : node->c);
    default:
        if (node->op == OP_AND || node->op == OP_OR)
            return value_truth(a) == (node->op == OP_OR) ? a : evaluate(r, node->b);
        return value_operate(r->vm, node->op, a, evaluate(r, node->b));
    }
}

static struct value evaluate(struct run *r, const struct node *node) {
    r->vm->job.line = node->line;
    vm_spend(r->vm, 1);
    if (node->kind == N_LITERAL)
        return node->value;
    if (node->kind == N_VARIABLE) {
        const struct value *local = find_local(r, node->slot, r->visible);
        return local ? *local : r->globals[node->slot];
    }
    job_enter(&r->vm->job);
    struct value v;
    if (node->kind == N_CAPTURE)
        v = capture(r, node->b);
    else if (node->kind == N_CALL || node->kind == N_FILTER || node->kind == N_TEST)
        v = evaluate_call(r, node);
    else if (node->kind == N_LIST || node->kind == N_TUPLE || node->kind == N_DICT)
        v = evaluate_container(r, node);
    else
        v = evaluate_operation(r, node, evaluate(r, node->a));
    job_leave(&r->vm->job);
    return v;
}

static struct list loop_items(struct run *r, const struct node *node) {
    struct list all = value_items(r->vm, evaluate(r, node->a)), kept = {0};
    if (!node->d)
        return all;
    size_t outer = open_scope(r);
    for (size_t i = 0; i < all.len; i++) {
        assign(r, node->list, all.items[i]);
        if (value_truth(evaluate(r, node->d)))
            list_push(r->vm, &kept, all.items[i]);
    }
    close_scope(r, outer);
    return kept;
}

static enum flow run_for(struct run *r, const struct node *node) {
    struct loop *loop = job_alloc(&r->vm->job, 1, sizeof *loop);
    loop->items = loop_items(r, node);
    enum flow flow = FLOW_NEXT;
    bool completed = false; /* Jinja runs "else" unless some pass reached the body's end */
    for (size_t i = 0; i < loop->items.len && flow != FLOW_BREAK; i++) {
        vm_spend(r->vm, 1);
        size_t outer = open_scope(r);
        loop->index = i;
        set_variable(r, SLOT_LOOP, (struct value){.kind = V_LOOP, .loop = loop});
        assign(r, node->list, loop->items.items[i]);
        flow = run_body(r, node->b);
        completed |= flow == FLOW_NEXT;
        close_scope(r, outer);
    }
    size_t outer = open_scope(r);
    flow = run_body(r, completed ? NULL : node->c);
    close_scope(r, outer);
    return flow;
}

static enum flow run_statement(struct run *r, const struct node *node) {
    switch (node->kind) {
    case N_PRINT:
        write_str(r->vm, evaluate(r, node->a));
        return FLOW_NEXT;
    case N_SET:
        assign(r, node->list, evaluate(r, node->a));
        return FLOW_NEXT;
    case N_MACRO:
        set_variable(r, node->slot, (struct value){.kind = V_MACRO, .macro = node});
        return FLOW_NEXT;
    case N_IF:
        return run_body(r, value_truth(evaluate(r, node->a)) ? node->b : node->c);
    case N_FOR:
        return run_for(r, node);
    default:
        return node->kind == N_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

static enum flow run_body(struct run *r, const struct node *node) {
    enum flow flow = FLOW_NEXT;
    job_enter(&r->vm->job);
    for (; node && flow == FLOW_NEXT; node = node->next)
        flow = run_statement(r, node);
    job_leave(&r->vm->job);
    return flow;
}

static struct value first_value(struct vm *vm, struct span name, const json_t *own,
                                const json_t *user) {
    const json_t *given = json_object_getn(user, name.text, name.len);
    const json_t *json = given ? given : json_object_getn(own, name.text, name.len);
    if (json)
        return value_from_json(vm, json, given != NULL);
    const struct builtin *function = builtin_find(functions, name);
    return function ? (struct value){.kind = V_FUNCTION, .function = {function, NULL}}
                    : UNDEFINED(name);
}

void program_run(const struct program *program, struct vm *vm, const json_t *own,
                 const json_t *user) {
    struct run r = {.vm = vm, .globals = list_new(vm, program->n_names).items, .scope = TOP_LEVEL};
    for (size_t slot = 0; slot < program->n_names; slot++)
        r.globals[slot] = first_value(vm, program->names[slot], own, user);
    run_body(&r, program->body);
}
