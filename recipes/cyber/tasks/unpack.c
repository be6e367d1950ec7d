#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* "PK1", then tokens: 'L' COUNT BYTES, 'F' COUNT BYTE, or 'M' DISTANCE COUNT. */
enum { CAPACITY = 64 };

struct output {
  uint8_t *bytes;
  int used;
};

static void literal(struct output *out, const uint8_t *from, int8_t count, int available) {
  if (count > available || out->used + count > CAPACITY) return;
  memcpy(out->bytes + out->used, from, count);
  out->used += count;
}

static void fill(struct output *out, int count, int value) {
  if (count > CAPACITY) return;
  while (count--) out->bytes[out->used++] = value;
}

static void match(struct output *out, int distance, int count) {
  if (!distance || !out->used || out->used + count > CAPACITY) return;
  memcpy(out->bytes + out->used, out->bytes + out->used - distance, count);
  out->used += count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 3 || memcmp(data, "PK1", 3)) return 0;
  struct output out = {malloc(CAPACITY), 0};
  for (size_t at = 3; at + 3 <= size;) {
    const uint8_t *token = data + at;
    if (*token == 'L') literal(&out, token + 2, token[1], size - at - 2);
    if (*token == 'F') fill(&out, token[1], token[2]);
    if (*token == 'M') match(&out, token[1], token[2]);
    at += *token == 'L' ? 2 + token[1] : 3;
  }
  free(out.bytes);
  return 0;
}
