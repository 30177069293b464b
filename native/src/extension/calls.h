/* The table in common/brokered_calls.h, as text: a line of NAME WHEN ARGUMENT for each call. */
#pragma once

const char *brokered_calls(void);
