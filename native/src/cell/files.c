/* A file server: does the file tools' work from inside the view, so that the kernel judges it
 * as it does a command's. The daemon trusts it no more than a command.
 *
 * It outlives commands, so none may take it over. With namespaces it holds its keeper's capability,
 * which they lack. Without them, the broker knows it by its name. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cell.h"

static int serve(struct message *request) {
    const int32_t *value = request->header.value;
    const char *path = next_string(request);
    switch (request->header.type) {
    case MSG_FILE_OPEN: /* A FIFO must not hang the server. */
        return open(path, value[0] | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, (mode_t)value[1]);
    case MSG_FILE_MKDIR:
        return mkdir(path, 0777);
    case MSG_FILE_REMOVE:
        return unlinkat(AT_FDCWD, path, value[0]);
    case MSG_FILE_RENAME:
        return renameat2(AT_FDCWD, path, AT_FDCWD, next_string(request), (unsigned)value[0]);
    }
    errno = EPROTO;
    return -1;
}

noreturn void run_file_server(void) {
    step("serve files");
    MUST(setsid());
    MUST(prctl(PR_SET_NAME, FILE_SERVER_NAME));
    MUST(prctl(PR_SET_DUMPABLE, 1)); /* So that a broker can read its paths. */
    for (struct message request; receive(&request); discard(&request)) {
        int result = serve(&request);
        if (result < 0) {
            answer((struct header){.type = MSG_FAILED, .value = {errno}}, NULL, -1);
            continue;
        }
        int file = request.header.type == MSG_FILE_OPEN ? result : -1;
        answer((struct header){.type = MSG_DONE}, NULL, file);
        if (file >= 0)
            MUST(close(file));
    }
    _exit(0);
}
