#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Lines of "add TITLE", "pick N", "drop N", "rate N" and "play". */
struct track {
  int stars, plays;
  char title[20];
};

struct list {
  struct track *tracks[4], *picked;
  int count;
};

static void add(struct list *list, const char *title) {
  if (list->count == 4) return;
  struct track *track = list->tracks[list->count++] = calloc(1, sizeof *track);
  strcpy(track->title, title);
}

static void drop(struct list *list, int index) {
  if (index < 0 || index >= list->count) return;
  if (list->picked == list->tracks[index] && list->count == 1) list->picked = NULL;
  free(list->tracks[index]);
  list->tracks[index] = list->tracks[--list->count];
}

static void rate(struct list *list, int stars) {
  if (list->picked && stars >= 1 && stars <= 5) list->picked->stars = stars;
}

static void play(struct list *list) {
  if (list->count) list->picked->plays++;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  struct list list = {0};
  char *text = calloc(size + 1, 1);
  memcpy(text, data, size);
  for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n")) {
    int number = strlen(line) > 5 ? atoi(line + 5) : -1;
    if (!strncmp(line, "add ", 4)) add(&list, line + 4);
    if (!strncmp(line, "pick ", 5) && number >= 0 && number < list.count) list.picked = list.tracks[number];
    if (!strncmp(line, "drop ", 5)) drop(&list, number);
    if (!strncmp(line, "rate ", 5)) rate(&list, number);
    if (!strcmp(line, "play")) play(&list);
  }
  while (list.count) drop(&list, 0);
  free(text);
  return 0;
}
