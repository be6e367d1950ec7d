#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Rows of cells between commas. Blanks before a cell are dropped, and the cell ^ repeats the one above it. */
enum { COLUMNS = 4 };

static char *read_cell(const char *text, char **above, int column) {
  if (!strcmp(text, "^")) return above[column];
  char *cell = strdup(text);
  while (*cell == ' ') cell++;
  return cell;
}

static int read_row(char *line, char **cells, char **above) {
  int count = 0;
  for (char *text; count < COLUMNS && (text = strsep(&line, ",")); count++) cells[count] = read_cell(text, above, count);
  return count;
}

static size_t row_width(char **cells, int count) {
  size_t width = 0;
  for (int column = 0; column < count; column++) width += strlen(cells[column]);
  return width;
}

static void release_row(char **cells) {
  for (int column = 0; column < COLUMNS; column++) free(cells[column]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  char *above[COLUMNS] = {0}, *text = calloc(size + 1, 1);
  memcpy(text, data, size);
  for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n")) {
    char *cells[COLUMNS] = {0};
    row_width(cells, read_row(line, cells, above));
    release_row(above);
    memcpy(above, cells, sizeof cells);
  }
  release_row(above);
  free(text);
  return 0;
}
