/* Landlock's interface. Distributions ship headers far older than the kernels that they run. */
#pragma once
#include <stdint.h>

enum { SYSCALL_CREATE_RULESET = 444, SYSCALL_ADD_RULE = 445, SYSCALL_RESTRICT_SELF = 446 };
enum { CREATE_RULESET_VERSION = 1, RULE_PATH_BENEATH = 1 };

/* An older kernel accepts the later fields as long as they are zero. */
struct ruleset_attr {
    uint64_t files, network, scopes;
};

struct path_beneath_attr {
    uint64_t rights;
    int32_t fd;
} __attribute__((packed));
