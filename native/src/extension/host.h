/* Asking the kernel what it can do. */
#pragma once
#include <stdint.h>

/* The Landlock ABI that the kernel claims, or a negative errno. */
int landlock_abi(void);
/* Whether it really accepts a ruleset with these rights and scopes: 0, or an errno. */
int landlock_try(uint64_t rights, uint64_t scopes);
