/* The calls that are refused by argument, in a trace.
 *
 * The kernel tells nobody of a filter's refusals. So a traced view sends them to the broker, which
 * runs the very program that the kernel would have run, and gives its answer. */
#include <linux/audit.h>
#include <linux/filter.h>
#include <stdio.h>
#include <string.h>

#include "broker.h"

#ifdef __x86_64__
#define MACHINE AUDIT_ARCH_X86_64
#else
#define MACHINE AUDIT_ARCH_AARCH64
#endif

static struct sock_filter code[BPF_MAXINSNS];
static size_t length;

/* Closes `program_fd`. */
void adopt_refusals(int program_fd) {
    step("read the seccomp filter");
    length = (size_t)MUST(pread(program_fd, code, sizeof code, 0)) / sizeof *code;
    MUST(close(program_fd));
}

/* It knows the instructions that libseccomp emits. `read` gets the arguments that it looked at. */
static uint32_t run(const struct seccomp_data *call, uint64_t read[6]) {
    uint32_t value = 0;
    for (size_t at = 0;;) {
        REQUIRE(at < length);
        struct sock_filter op = code[at++];
        switch (op.code) {
        case BPF_LD | BPF_W | BPF_ABS:
            REQUIRE(op.k <= sizeof *call - sizeof value);
            memcpy(&value, (const char *)call + op.k, sizeof value);
            if (op.k >= offsetof(struct seccomp_data, args)) {
                size_t index = (op.k - offsetof(struct seccomp_data, args)) / sizeof *read;
                read[index] = call->args[index];
            }
            break;
        case BPF_ALU | BPF_AND | BPF_K: value &= op.k; break;
        case BPF_JMP | BPF_JA: at += op.k; break;
        case BPF_JMP | BPF_JEQ | BPF_K: at += value == op.k ? op.jt : op.jf; break;
        case BPF_JMP | BPF_JGT | BPF_K: at += value > op.k ? op.jt : op.jf; break;
        case BPF_JMP | BPF_JGE | BPF_K: at += value >= op.k ? op.jt : op.jf; break;
        case BPF_RET | BPF_K: return op.k;
        default: REQUIRE(false);
        }
    }
}

/* The filter's answer, or UNJUDGED if it has nothing against the call. */
long refuse_by_argument(const struct request *request) {
    struct seccomp_data call = {.nr = request->number, .arch = MACHINE};
    memcpy(call.args, request->args, sizeof call.args);
    uint64_t read[6] = {0};
    uint32_t action = run(&call, read);
    if (action == SECCOMP_RET_ALLOW)
        return UNJUDGED;
    REQUIRE((action & SECCOMP_RET_ACTION_FULL) == SECCOMP_RET_ERRNO);
    int error = (int)(action & SECCOMP_RET_DATA);
    /* The other arguments are left out, or each repeat of the call would look new. */
    char text[COUNT(read) * 17 + 1], *end = text;
    for (size_t i = 0; i < COUNT(read); i++)
        end += sprintf(end, "%llx ", (unsigned long long)read[i]);
    return error ? deny(request, DENIED_SYSCALL, text, error) : 0;
}
