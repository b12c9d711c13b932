/* The `tessera` command: picks a subcommand. */
#include <stdio.h>
#include <string.h>

#include "deploy/drain.h"
#include "deploy/gpus.h"
#include "deploy/probe.h"
#include "deploy/pull.h"
#include "deploy/serve.h"
#include "lib/base/macros.h"
#include "lib/base/version.h"

static const struct {
    const char *name, *help;
    int (*run)(int argc, char **argv);
} commands[] = {
    {"serve", "serve a model from this machine", serve_main},
    {"pull", "download a model into the Hugging Face cache", pull_main},
    {"probe", "send one question through a cluster and time each stage", probe_main},
    {"drain", "take a member out of its pool, or put it back", drain_main},
    {"gpus", "list the GPUs that members can use", gpus_main},
};

static void print_usage(FILE *out) {
    fputs("Usage: tessera COMMAND [flags]\n\n"
          "Tessera serves vision-language models over HTTP.\n\nCommands:\n",
          out);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(out, "  %-7s%s\n", commands[i].name, commands[i].help);
    fputs("\n`tessera COMMAND --help` lists a command's flags, and --version prints the release.\n",
          out);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return 2;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
        print_usage(stdout);
        return 0;
    }
    if (strcmp(argv[1], "--version") == 0) {
        puts("tessera " TESSERA_VERSION);
        return 0;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(argv[1], commands[i].name) == 0)
            return commands[i].run(argc - 1, argv + 1);
    fprintf(stderr, "tessera: unknown command '%s' (see --help)\n", argv[1]);
    return 2;
}
