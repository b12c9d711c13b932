/* web.h: the fixed pages, which are built into the program. Read-only once opened. */
#pragma once

struct web {
    char *page;   /* the playground, with its style and script inside */
    char *policy; /* its Content-Security-Policy, which lets those two run and nothing else */
    const char *openapi;
};

struct web web_open(void);
/* Accepts one that is all zeros. */
void web_close(struct web *web);
