/* Many files of one folder at a time. Nothing here follows a link. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { LISTING_BYTES = 32768, LISTING_ENTRIES = 1366 };

/* The times are in nanoseconds. `inode` and `modified` are cut to 63 bits. */
struct file_status {
    int64_t mode, size, inode, modified, changed, links;
};

/* The next entries of an open folder, with a NUL after each name, and the mode 0 for one that has
 * just gone. `names_size` gets the bytes of those. Returns their count, 0 at the end, or -errno. */
int list_folder(int folder, char *names, size_t *names_size, struct file_status *statuses);

struct file_contents {
    uint8_t *data; /* One file after the other. `release_contents` frees it */
    size_t size, capacity;
};

/* Reads the first of `count` files, and more until `contents` has `enough`. Returns how many, or
 * -errno. A status is from before the read, and its mode is 0 if the file has just gone. A length
 * is -1 for what is no readable file, is larger than `most`, or would take the total past `budget`. */
int read_files(int folder, const char *names, int count, int64_t most, int64_t budget, size_t enough,
               struct file_contents *contents, struct file_status *statuses, int64_t *lengths);
void release_contents(struct file_contents *contents);
