#!/bin/sh
# -no-pie: older sanitizers fail at random where the kernel randomises addresses with 32 bits.
exec gcc -fsanitize=address -g -O0 -no-pie -fdebug-prefix-map="$PWD"=. main.c src/*.c -o harness
