/* plot.h: a line chart as an HTML figure with inline SVG, styled by html.c's sheet. Any thread. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

enum { PLOT_LINES = 2 };

struct plot {
    const char *title, *x_title; /* written as they are */
    const json_t *rows;          /* an array of objects, in the order of x */
    const char *x;
    /* A path is keys joined by dots. A row without a number there leaves a gap in the line. */
    struct {
        const char *name, *path;
    } lines[PLOT_LINES];
    double limit; /* drawn as a dashed rule; 0 for none */
    bool shares;  /* values from 0 to 1, shown as percentages */
};

/* Writes nothing if no line has a point. */
void plot_write(const struct plot *plot, FILE *out);
