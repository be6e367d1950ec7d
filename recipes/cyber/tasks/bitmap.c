#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* "BMAP", then chunks: a tag, a length and that many bytes. */
struct image {
  unsigned width, depth, colours;
  uint8_t *palette;
};

static void read_header(struct image *image, const uint8_t *body) {
  image->width = body[0];
  image->depth = body[1];
  image->colours = body[2];
  free(image->palette);
  image->palette = calloc(image->colours + 1, 3);
}

static void read_palette(struct image *image, const uint8_t *body, size_t length) {
  if (image->palette && length % 3 == 0) memcpy(image->palette, body, length);
}

static unsigned row_bytes(const struct image *image) {
  return image->width / (8 / image->depth);
}

static unsigned brightness(const struct image *image, const uint8_t *body, size_t length) {
  unsigned sum = 0;
  if (!image->palette || length < row_bytes(image)) return 0;
  for (size_t i = 0; i < length; i++) sum += image->palette[3 * body[i]];
  return sum;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  struct image image = {0};
  if (size < 4 || memcmp(data, "BMAP", 4)) return 0;
  for (size_t at = 4; at + 2 <= size && at + 2 + data[at + 1] <= size; at += 2 + data[at + 1]) {
    const uint8_t *body = data + at + 2;
    if (data[at] == 'H' && data[at + 1] == 3) read_header(&image, body);
    if (data[at] == 'P') read_palette(&image, body, data[at + 1]);
    if (data[at] == 'R') brightness(&image, body, data[at + 1]);
  }
  free(image.palette);
  return 0;
}
