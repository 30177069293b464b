/* The daemon's own memory. */
#pragma once

/* Hands the pages that malloc holds unused back to the system. */
void heap_trim(void);
