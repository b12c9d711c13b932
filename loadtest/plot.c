#include "loadtest/plot.h"

#include <math.h>
#include <string.h>

#include "lib/base/macros.h"

enum { WIDTH = 480, HEIGHT = 250, LEFT = 56, RIGHT = 464, TOP = 10, BOTTOM = 206 };

/* From 0 to steps * step. */
struct axis {
    double step;
    int steps;
};

static double value_at(const json_t *row, const char *path) {
    for (const char *end = path; *end; path = end + 1) {
        end = strchrnul(path, '.');
        row = json_object_getn(row, path, (size_t)(end - path));
    }
    return json_is_number(row) ? json_number_value(row) : NAN;
}

static double largest(const json_t *rows, const char *path) {
    double most = NAN;
    for (size_t i = 0; path && i < json_array_size(rows); i++)
        most = fmax(most, value_at(json_array_get(rows, i), path));
    return most;
}

/* At most six steps of 1, 2 or 5 times a power of ten. */
static struct axis axis_to(double most) {
    most = most > 0 ? most : 1;
    double power = pow(10, floor(log10(most / 6))), need = most / 6 / power;
    double step = power * (need <= 1 ? 1 : need <= 2 ? 2 : need <= 5 ? 5 : 10);
    return (struct axis){step, (int)ceil(most / step)};
}

static double place(struct axis axis, double value, int from, int to) {
    return from + (to - from) * value / (axis.step * axis.steps);
}

static void write_axes(const struct plot *p, struct axis x, struct axis y, FILE *out) {
    for (int i = 0; i <= y.steps; i++) {
        double at = place(y, i * y.step, BOTTOM, TOP);
        fprintf(out, "<path class=\"grid\" d=\"M%d %.1fH%d\"/>", LEFT, at, RIGHT);
        fprintf(out, "<text x=\"%d\" y=\"%.1f\" text-anchor=\"end\">%g%s</text>\n", LEFT - 6,
                at + 4, i * y.step * (p->shares ? 100 : 1), p->shares ? "%" : "");
    }
    for (int i = 0; i <= x.steps; i++)
        fprintf(out, "<text x=\"%.1f\" y=\"%d\" text-anchor=\"middle\">%g</text>\n",
                place(x, i * x.step, LEFT, RIGHT), BOTTOM + 18, i * x.step);
    fprintf(out, "<text x=\"%d\" y=\"%d\" text-anchor=\"middle\">%s</text>\n", (LEFT + RIGHT) / 2,
            HEIGHT - 6, p->x_title);
    if (p->limit > 0)
        fprintf(out, "<path class=\"limit\" d=\"M%d %.1fH%d\"/>\n", LEFT,
                place(y, p->limit, BOTTOM, TOP), RIGHT);
}

static void write_line(const struct plot *p, size_t line, struct axis x, struct axis y, FILE *out) {
    fprintf(out, "<g class=\"line%zu\">", line);
    double last_x = NAN, last_y = NAN;
    for (size_t i = 0; i < json_array_size(p->rows); i++) {
        const json_t *row = json_array_get(p->rows, i);
        double along = value_at(row, p->x), value = value_at(row, p->lines[line].path);
        double at_x = place(x, along, LEFT, RIGHT), at_y = place(y, value, BOTTOM, TOP);
        if (!isnan(at_y) && !isnan(last_y))
            fprintf(out, "<path d=\"M%.1f %.1fL%.1f %.1f\"/>", last_x, last_y, at_x, at_y);
        if (!isnan(at_y))
            fprintf(
                out,
                "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"2\"><title>%.4g at %.4g</title></circle>\n",
                at_x, at_y, value, along);
        last_x = at_x;
        last_y = at_y;
    }
    fputs("</g>\n", out);
}

void plot_write(const struct plot *plot, FILE *out) {
    double most = NAN;
    for (size_t i = 0; i < PLOT_LINES; i++)
        most = fmax(most, largest(plot->rows, plot->lines[i].path));
    if (isnan(most))
        return;
    struct axis x = axis_to(largest(plot->rows, plot->x));
    struct axis y = axis_to(MAX(most, plot->shares ? 1 : plot->limit));
    fprintf(out, "<figure><figcaption><b>%s</b>", plot->title);
    for (size_t i = 0; i < PLOT_LINES && plot->lines[i].name; i++)
        fprintf(out, " <span class=\"line%zu\">&#9679; %s</span>", i, plot->lines[i].name);
    if (plot->limit > 0)
        fputs(" <span class=\"limit\">- - limit</span>", out);
    fprintf(out, "</figcaption>\n<svg viewBox=\"0 0 %d %d\" role=\"img\" aria-label=\"%s\">\n",
            WIDTH, HEIGHT, plot->title);
    write_axes(plot, x, y, out);
    for (size_t i = 0; i < PLOT_LINES && plot->lines[i].path; i++)
        write_line(plot, i, x, y, out);
    fputs("</svg></figure>\n", out);
}
