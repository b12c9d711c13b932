#include "router/grammar/formats.h"

#include <string.h>

#include "lib/base/macros.h"

#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DATE                                                                                       \
    "(?!0000)(\\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|"              \
    "(0[13578]|1[02])-31)|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"
#define N "\\d{1,6}"
#define SPAN "T(" N "H(" N "M(" N "S)?)?|" N "M(" N "S)?|" N "S)"
#define DURATION                                                                                   \
    "P((" N "D|" N "M(" N "D)?|\\d{1,4}Y(" N "M(" N "D)?)?)(" SPAN ")?|" SPAN "|" N "W)"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define HEX "[0-9a-fA-F]"
#define H HEX "{1,4}"
/* `before` + 1 groups, "::", and then at most `after` + 1. */
#define GAP(before, after) "|(" H ":){" #before "}" H "::((" H ":){0," #after "}" H ")?"
#define IPV6                                                                                       \
    "(" H ":){7}" H "|::((" H ":){0,6}" H ")?|(" H ":){7}:" GAP(0, 5) GAP(1, 4) GAP(2, 3)          \
        GAP(3, 2) GAP(4, 1) GAP(5, 0)
#define UUID(version, variant)                                                                     \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define LABEL "[a-zA-Z0-9](-?[a-zA-Z0-9])*"
#define HOST_LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
#define DOMAIN "(" LABEL "\\.)+[a-zA-Z]{2,}"
#define EMAIL "[\\w%+'-]+(\\.[\\w%+'-]+)*@" DOMAIN
#define URI_CHAR "([\\w.~!$&'()*+,;=:@/?-]|%" HEX HEX ")"
#define URI_REST "([/?]" URI_CHAR "*)?(#" URI_CHAR "*)?"
#define URI                                                                                        \
    "[a-z][a-z0-9+.-]*://((" LABEL "\\.)*[a-zA-Z](-?[a-zA-Z0-9])*|" IPV4                           \
    ")(:[1-5]?\\d{1,4})?" URI_REST "|(mailto|urn|tel|data):(?!/)" URI_CHAR "+|file:///" URI_CHAR   \
    "*"
#define URI_REFERENCE URI "|(?!//)[\\w.~-]*" URI_REST
#define POINTER "(/([^~/]|~[01])*)*"

static const struct {
    const char *name, *pattern;
} formats[] = {
    {"date", DATE},
    {"time", TIME},
    {"date-time", DATE "T" TIME},
    {"duration", DURATION},
    {"email", EMAIL},
    {"idn-email", EMAIL},
    {"hostname", HOST_LABEL "(\\." HOST_LABEL "){0,5}"},
    {"ipv4", IPV4},
    {"ipv6", IPV6},
    {"uuid", UUID(HEX, HEX)},
    {"uri", URI},
    {"iri", URI},
    {"uri-reference", URI_REFERENCE},
    {"iri-reference", URI_REFERENCE},
    {"json-pointer", POINTER},
    {"relative-json-pointer", "(0|[1-9]{1,3})(#|" POINTER ")"},
    /* Pydantic's. */
    {"uuid1", UUID("1", "[89abAB]")},
    {"uuid3", UUID("3", "[89abAB]")},
    {"uuid4", UUID("4", "[89abAB]")},
    {"uuid5", UUID("5", "[89abAB]")},
    {"uuid6", UUID("6", "[89abAB]")},
    {"uuid7", UUID("7", "[89abAB]")},
    {"uuid8", UUID("8", "[89abAB]")},
    {"ipvanyaddress", IPV4 "|" IPV6},
};

const char *formats_pattern(const char *name) {
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (strcmp(formats[i].name, name) == 0)
            return formats[i].pattern;
    return NULL;
}

bool formats_is_unsupported(const char *name) {
    return strcmp(name, "regex") == 0 || strcmp(name, "uri-template") == 0 ||
           strcmp(name, "idn-hostname") == 0;
}
