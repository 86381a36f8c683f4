// A disk that fills up during a save. This program's `write` and `fsync` stand in for the C library's.
#include "process.h"

#include <errno.h>
#include <glob.h>
#include <sys/syscall.h>
#include <unistd.h>

static size_t free_bytes = SIZE_MAX;
// Network and copy-on-write file systems may take every byte, and refuse them only when they are synced.
static int fails_late;

ssize_t write(int file, const void *bytes, size_t count) {
    if (!free_bytes) return errno = ENOSPC, -1;
    if (count > free_bytes) count = free_bytes;
    free_bytes -= count;
    return syscall(SYS_write, file, bytes, count);
}

int fsync(int file) { return fails_late ? (errno = ENOSPC, -1) : (int)syscall(SYS_fsync, file); }

static uint64_t saved_turns(EngineHandle engine) {
    EngineSessionId session;
    const EngineSessionInfo *info;
    OK(engine_session_restore_file(engine, "save", 4, &session, &error));
    OK(engine_session_info(engine, session, &info, &error));
    uint64_t turns = info->turns;
    engine_free(info);
    return turns;
}

int main(void) {
    EngineHandle engine = create(tiny_options());
    EngineRequest turn = token_request(100, 4);
    OK(engine_session_create(engine, &turn.session, &error));
    engine_free(run(engine, turn));
    OK(engine_session_save_file(engine, turn.session, 1, "save", 4, &error));
    engine_free(run(engine, turn));

    int files = open_files();
    size_t room[] = {0, 1, 5000, SIZE_MAX};
    for (int i = 0; i < 4; i++) {
        free_bytes = room[i];
        fails_late = room[i] == SIZE_MAX;
        FAILS(engine_session_save_file(engine, turn.session, 1, "save", 4, &error), IO, "No space left");
        free_bytes = SIZE_MAX;
        glob_t leftovers;
        CHECK(saved_turns(engine) == 1 && open_files() == files && glob(".[a-z]*", 0, NULL, &leftovers) == GLOB_NOMATCH);
    }
    fails_late = 0;
    OK(engine_session_save_file(engine, turn.session, 1, "save", 4, &error));
    CHECK(saved_turns(engine) == 2);
    OK(engine_destroy(engine, &error));
}
