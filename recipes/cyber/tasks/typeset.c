#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Lines that start with a dot are requests: .tab N, .indent N, .title TEXT and .quit STATUS. Others are printed. */
static int tabs[6], tab_count, margin;
static char title[32];

static void add_tab(int column) {
  if (column <= 0 || (tab_count && column <= tabs[tab_count - 1])) return;
  tabs[tab_count++] = column;
}

static void set_title(const char *text) {
  if (strlen(text) <= sizeof title) strcpy(title, text);
}

static void print_line(const char *line) {
  char padding[20];
  memset(padding, ' ', margin);
  fprintf(stderr, "%.*s%s\n", margin, padding, line);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  char *text = calloc(size + 1, 1), *rest = text;
  memcpy(text, data, size);
  for (char *line; (line = strsep(&rest, "\n"));) {
    if (!strncmp(line, ".tab ", 5)) add_tab(atoi(line + 5));
    else if (!strncmp(line, ".indent ", 8)) margin = atoi(line + 8) & 31;
    else if (!strncmp(line, ".title ", 7)) set_title(line + 7);
    else if (!strncmp(line, ".quit ", 6)) exit(atoi(line + 6));
    else print_line(line);
  }
  free(text);
  return 0;
}
