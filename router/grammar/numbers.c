#include "router/grammar/numbers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/macros.h"

enum {
    MAX_FRACTION = 20,    /* digits, unless a bound needs more */
    FINER_DIGITS = 3,     /* than a bound has */
    MAX_EXACT_WHOLE = 15, /* digits before a point: with more, a double drops the fraction */
    MAX_EXPONENT = 279,   /* which no mantissa takes out of a double's range */
    MAX_MODULUS = 100000000,
};
/* The largest magnitudes where there is no bound. Each digit of a multiple costs many states. */
#define LARGEST 9223372036854775807.0L
#define LARGEST_MULTIPLE 9999999999999.0L

struct decimal {
    char text[400];
    const char *fraction; /* with no zeros at its end */
    int n_whole, n_fraction;
};

/* The magnitudes that one sign may have. */
struct side {
    bool possible, nonzero;
    struct decimal low, high;
};

struct numbers {
    struct side sides[2]; /* positive, negative */
    int max_fraction;
    bool exponents;
    uint32_t modulus; /* of the number times 10^max_fraction */
};

enum phase { SIGN, WHOLE, ZERO, FRACTION, EXPONENT_SIGN, EXPONENT };
enum order { SAME, LESS, MORE };

/* It fills a key, with no padding. */
struct state {
    uint8_t phase, negative, to_low, to_high; /* how the digits so far compare with each bound */
    uint16_t digits;                          /* in this phase */
    uint16_t divides;                         /* it is a multiple, if it ends here */
    uint32_t carry;                           /* ten times the remainder; or the exponent */
};

static struct dfa_key key_of(struct state s) {
    struct dfa_key key;
    _Static_assert(sizeof key == sizeof s, "a state is a key");
    memcpy(&key, &s, sizeof key);
    return key;
}

/* With the fewest digits that read back as the same double. */
static void to_decimal(long double x, struct decimal *d) {
    int places = 0;
    for (int digits = 0; x != floorl(x) && digits <= 16; digits++) {
        snprintf(d->text, sizeof d->text, "%.*e", digits, (double)x);
        places = digits - (int)strtol(strchr(d->text, 'e') + 1, NULL, 10);
        if (strtod(d->text, NULL) == (double)x)
            break;
    }
    snprintf(d->text, sizeof d->text, "%.*Lf", places, fabsl(x));
    d->n_whole = (int)strcspn(d->text, ".");
    d->fraction = d->text + d->n_whole + (places > 0);
    d->n_fraction = places;
}

/* The least value that a lower bound allows. */
static long double least_allowed(long double bound, bool excluded, bool integers) {
    if (integers || fabsl(bound) >= 0x1p53L)
        return ceill(excluded ? nextafterl(bound, INFINITY) : bound);
    return excluded && bound != 0 ? nextafter((double)bound, INFINITY) : bound;
}

static void set_side(struct numbers *n, struct side *side, struct number_range r, bool integers) {
    long double low = r.low < 0 ? 0 : least_allowed(r.low, r.above, integers);
    long double high = isinf(r.high) && r.high > 0
                           ? fmaxl(r.step ? LARGEST_MULTIPLE : LARGEST, floorl(low) * 10)
                           : -least_allowed(-r.high, r.below, integers);
    side->nonzero |= r.low == 0 && r.above;
    side->possible = low <= high && !(r.high == 0 && r.below);
    if (!side->possible)
        return;
    to_decimal(low, &side->low);
    to_decimal(high, &side->high);
    if (!integers && !r.step)
        n->max_fraction =
            MAX(n->max_fraction, MAX(side->low.n_fraction, side->high.n_fraction) + FINER_DIGITS);
}

static uint8_t compare(uint8_t so_far, int mine, int theirs) {
    return so_far != SAME || mine == theirs ? so_far : mine < theirs ? LESS : MORE;
}

static uint8_t after_digit(uint8_t so_far, struct state s, const struct decimal *bound, int digit) {
    if (s.phase == FRACTION)
        return compare(so_far, digit,
                       s.digits < bound->n_fraction ? bound->fraction[s.digits] : '0');
    return s.digits < bound->n_whole ? compare(so_far, digit, bound->text[s.digits]) : MORE;
}

/* The longer whole part is the larger. */
static struct state at_point(const struct side *side, struct state s) {
    if (s.phase == FRACTION)
        return s;
    if (s.digits != side->low.n_whole)
        s.to_low = compare(SAME, s.digits, side->low.n_whole);
    if (s.digits != side->high.n_whole)
        s.to_high = compare(SAME, s.digits, side->high.n_whole);
    s.phase = FRACTION;
    s.digits = 0;
    return s;
}

static bool may_end(const struct side *side, struct state s) {
    if (s.digits == 0 || !s.divides)
        return false;
    s = at_point(side, s);
    bool at_low = s.to_low == SAME && s.digits >= side->low.n_fraction;
    bool is_zero = at_low && strcmp(side->low.text, "0") == 0;
    return (s.to_low == MORE || (at_low && !(is_zero && side->nonzero))) && s.to_high != MORE;
}

static void add_digits(const struct numbers *n, struct state s, struct dfa_maker *maker) {
    const struct side *side = &n->sides[s.negative];
    bool fraction = s.phase == FRACTION;
    if (s.phase == ZERO || s.digits >= (fraction ? n->max_fraction : side->high.n_whole))
        return;
    for (uint32_t digit = '0'; digit <= '9'; digit++) {
        struct state next = s;
        next.phase = fraction ? FRACTION : s.digits == 0 && digit == '0' ? ZERO : WHOLE;
        next.to_low = after_digit(s.to_low, s, &side->low, (int)digit);
        next.to_high = after_digit(s.to_high, s, &side->high, (int)digit);
        next.digits++;
        uint64_t remainder = (s.carry + digit - '0') % n->modulus;
        next.carry = (uint32_t)(remainder * 10 % n->modulus);
        for (int place = fraction ? next.digits : 0; remainder && place < n->max_fraction; place++)
            remainder = remainder * 10 % n->modulus;
        next.divides = remainder == 0;
        dfa_add_move(maker, digit, digit, key_of(next));
    }
}

static bool expand_exponent(struct state s, struct dfa_maker *maker) {
    struct state next = {.phase = EXPONENT};
    if (s.phase == EXPONENT_SIGN) {
        dfa_add_move(maker, '+', '+', key_of(next));
        dfa_add_move(maker, '-', '-', key_of(next));
    }
    for (uint32_t digit = 0; digit <= 9 && s.digits < 3; digit++) {
        next.carry = s.carry * 10 + digit;
        next.digits = s.digits + 1;
        if (next.digits == 3 || next.carry * 10 > MAX_EXPONENT)
            next = (struct state){.phase = EXPONENT, .digits = 3};
        dfa_add_move(maker, '0' + digit, '0' + digit, key_of(next));
    }
    return s.digits > 0;
}

static bool expand(void *context, struct dfa_key key, struct dfa_maker *maker) {
    const struct numbers *n = context;
    struct state s;
    memcpy(&s, &key, sizeof s);
    if (s.phase >= EXPONENT_SIGN)
        return expand_exponent(s, maker);
    if (s.phase == SIGN && n->sides[1].possible)
        dfa_add_move(maker, '-', '-', key_of((struct state){.phase = WHOLE, .negative = 1}));
    const struct side *side = &n->sides[s.negative];
    if (!side->possible)
        return false;
    if (s.phase != FRACTION && s.digits > 0 && s.digits <= MAX_EXACT_WHOLE)
        dfa_add_move(maker, '.', '.', key_of(at_point(side, s)));
    add_digits(n, s, maker);
    bool ends = may_end(side, s);
    if (ends && n->exponents) {
        dfa_add_move(maker, 'E', 'E', key_of((struct state){.phase = EXPONENT_SIGN}));
        dfa_add_move(maker, 'e', 'e', key_of((struct state){.phase = EXPONENT_SIGN}));
    }
    return ends;
}

static void set_step(struct effort *e, struct numbers *n, double step, bool integers) {
    struct decimal d;
    to_decimal(step, &d);
    long double modulus = roundl(step * powl(10, d.n_fraction));
    if (modulus > MAX_MODULUS || d.n_fraction > MAX_FRACTION) {
        effort_fail(e, "has a multipleOf with too many digits");
        return;
    }
    n->modulus = (uint32_t)modulus;
    n->max_fraction = integers ? 0 : d.n_fraction;
    /* The whole multiples of 2.5 are those of 5. */
    for (int place = 0; integers && place < d.n_fraction; place++) {
        n->modulus /= n->modulus % 2 ? 1 : 2;
        n->modulus /= n->modulus % 5 ? 1 : 5;
    }
}

struct dfa numbers_in(struct effort *e, const struct number_range *range, bool integers) {
    struct number_range r = *range, mirrored = {-r.high, -r.low, r.below, r.above, r.step};
    struct numbers n = {.max_fraction = integers ? 0 : MAX_FRACTION, .modulus = 1};
    /* An exponent keeps a number's sign, and nothing else. */
    n.exponents =
        !integers && !r.step && (isinf(r.low) || r.low == 0) && (isinf(r.high) || r.high == 0);
    n.sides[1].nonzero = true;
    effort_spend(e, 20000);
    if (r.step)
        set_step(e, &n, r.step, integers);
    set_side(&n, &n.sides[0], r, integers);
    set_side(&n, &n.sides[1], mirrored, integers);
    return dfa_explore(e, key_of((struct state){.phase = SIGN}), expand, &n);
}

bool numbers_hold(const struct number_range *r, long double value) {
    long double times = r->step ? value / r->step : 0;
    bool exact = r->step == floor(r->step); /* A decimal step is not quite its double. */
    return (r->above ? value > r->low : value >= r->low) &&
           (r->below ? value < r->high : value <= r->high) &&
           fabsl(times - roundl(times)) <= (exact ? 0 : fabsl(times) * 0x1p-51L);
}
