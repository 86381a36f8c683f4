// What the frame-loop examples share: a check that ends the program on an error, and a clock.
#include <libengine.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static const char *error;

static void check(EngineStatus status) {
    if (status == ENGINE_OK) return;
    fprintf(stderr, "%s\n", error);
    exit(1);
}

static uint64_t now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}
