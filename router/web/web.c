#include "router/web/web.h"

#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/base64.h"
#include "lib/base/buf.h"

/* Defines `name` as the text of the files, one after another. */
#define EMBED(name, files)                                                                         \
    __asm__(".pushsection .rodata\n" #name ":\n" files ".byte 0\n.popsection");                    \
    extern const char name[] /* NOLINT(bugprone-macro-parentheses) */
#define FILE_OF(name) ".incbin \"router/web/" name "\"\n"

EMBED(web_markup, FILE_OF("playground.html"));
EMBED(web_style, FILE_OF("playground.css"));
EMBED(web_script, FILE_OF("server.js") FILE_OF("pictures.js") FILE_OF("timing.js")
                      FILE_OF("pools.js") FILE_OF("chat.js"));
EMBED(web_openapi, FILE_OF("openapi.json"));

static void allow(struct buf *policy, const char *directive, const char *text) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)text, strlen(text), digest);
    buf_printf(policy, "; %s 'sha256-", directive);
    base64_encode(policy, digest, sizeof digest);
    buf_putc(policy, '\'');
}

struct web web_open(void) {
    struct buf page = {0}, policy = {0};
    const char *head_end = strstr(web_markup, "</head>");
    buf_append(&page, web_markup, (size_t)(head_end - web_markup));
    buf_printf(&page, "<style>%s</style>\n<script type=\"module\">%s</script>\n%s", web_style,
               web_script, head_end);
    /* Trusted Types make the browser itself refuse to turn any string into markup. */
    buf_puts(&policy, "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; "
                      "form-action 'none'; frame-ancestors 'none'; "
                      "require-trusted-types-for 'script'; trusted-types 'none'");
    allow(&policy, "style-src", web_style);
    allow(&policy, "script-src", web_script);
    return (struct web){buf_take(&page), buf_take(&policy), web_openapi};
}

void web_close(struct web *web) {
    free(web->page);
    free(web->policy);
    *web = (struct web){0};
}
