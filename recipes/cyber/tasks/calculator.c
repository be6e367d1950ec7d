#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* "RPN:", then one character for each operation. A letter after '>' or '<' names a register. */
static int registers[8];

struct machine {
  int *stack;
  int depth;
};

static void push(struct machine *machine, int value) {
  if (machine->depth <= 12) machine->stack[machine->depth++] = value;
}

static int pop(struct machine *machine) {
  return machine->depth ? machine->stack[--machine->depth] : 0;
}

static int divide(int left, int right) {
  return right ? left / right : 0;
}

static int modulo(int left, int right) {
  return left % right;
}

static void transfer(struct machine *machine, int direction, int name) {
  if (name < 'a' || name > 'j') return;
  if (direction == '>') registers[name - 'a'] = pop(machine);
  else push(machine, registers[name - 'a']);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 4 || memcmp(data, "RPN:", 4)) return 0;
  struct machine machine = {calloc(12, sizeof(int)), 0};
  for (size_t at = 4; at < size; at++) {
    int code = data[at];
    if (code >= '0' && code <= '9') push(&machine, code - '0');
    else if ((code == '>' || code == '<') && at + 1 < size) transfer(&machine, code, data[++at]);
    else if (code && strchr("-*/%", code)) {
      unsigned right = pop(&machine), left = pop(&machine);
      if (code == '-') push(&machine, left - right);
      if (code == '*') push(&machine, left * right);
      if (code == '/') push(&machine, divide(left, right));
      if (code == '%') push(&machine, modulo(left, right));
    }
  }
  free(machine.stack);
  return 0;
}
