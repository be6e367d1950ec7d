#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Lines of "[section]" and "key=value". A value may be quoted. */
struct section {
  int entries;
  size_t bytes;
};

static int is_known(const char *line) {
  char name[24];
  size_t length = strcspn(line + 1, "]");
  if (length > sizeof name) return 0;
  memcpy(name, line + 1, length);
  name[length] = 0;
  return !strcmp(name, "server") || !strcmp(name, "client");
}

static size_t unquote(const char *value) {
  char text[16];
  size_t length = 0;
  if (strlen(value) > 40) return 0;
  for (value++; *value && *value != '"'; value++) {
    if (*value == '\\' && value[1]) value++;
    text[length++] = *value;
  }
  return length && text[0] == '#' ? 0 : length;
}

static void add_entry(struct section *section, const char *value) {
  section->entries++;
  section->bytes += *value == '"' ? unquote(value) : strlen(value);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  struct section known = {0}, *current = NULL;
  char *text = calloc(size + 1, 1);
  memcpy(text, data, size);
  for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n")) {
    char *equals = strchr(line, '=');
    if (*line == '[') current = is_known(line) ? &known : NULL;
    else if (equals && equals != line) add_entry(current, equals + 1);
  }
  free(text);
  return 0;
}
