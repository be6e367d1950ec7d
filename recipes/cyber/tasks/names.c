#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* "NM", a count, then names. A name is labels, each after its length, and ends with 0, or with 0xC0 and an offset. */
static size_t name_length(const uint8_t *data, size_t size, size_t at) {
  size_t length = 0;
  while (at < size && data[at]) {
    if (data[at] == 0xC0) return data[at + 1] == at ? length : length + name_length(data, size, data[at + 1]);
    length += data[at] + 1;
    at += data[at] + 1;
  }
  return length;
}

static int is_local(const uint8_t *label, size_t length) {
  char lower[32];
  for (size_t i = 0; i < length; i++) lower[i] = label[i] | 0x20;
  return length == 5 && !memcmp(lower, "local", 5);
}

static size_t skip_name(const uint8_t *data, size_t size, size_t at, int *locals) {
  while (at < size && data[at] && data[at] < 64 && at + data[at] < size) {
    *locals += is_local(data + at + 1, data[at]);
    at += data[at] + 1;
  }
  return at < size && data[at] == 0xC0 ? at + 2 : at + 1;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  int locals = 0;
  if (size < 3 || memcmp(data, "NM", 2)) return 0;
  for (size_t at = 3, left = data[2]; left && at < size; left--) {
    if (name_length(data, size, at) > 255) break;
    at = skip_name(data, size, at, &locals);
  }
  return 0;
}
