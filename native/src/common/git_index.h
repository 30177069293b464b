/* Reads git's index, as gitformat-index(5) describes it. The broker and the daemon share this. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum index_verdict {
    INDEX_SOUND,
    INDEX_MALFORMED,
    INDEX_INCOMPLETE, /* Split or sparse: it leads git to entries that are not in the file */
    INDEX_BAD_ENTRY,  /* One that git would not have added */
};

enum { INDEX_NAME_BYTES = 4097 };

/* A cursor over the entries. */
struct git_index {
    const char *data;
    size_t size, hash_size;
    uint32_t version, unread;
    bool malformed;
    /* The current entry. */
    size_t start, end;
    uint32_t mode;
    size_t name_length, shared_length; /* Version 4 takes the start of a name from the last one */
    char name[INDEX_NAME_BYTES];
};

void open_index(struct git_index *index, const char *data, size_t size, size_t hash_size);
/* Each is false after the last entry, or at one that is malformed. */
bool next_gitlink(struct git_index *index);
/* `paths` are strings, one after another, up to an empty one. */
bool next_entry_within(struct git_index *index, const char *paths);
enum index_verdict check_index(const char *data, size_t size, size_t hash_size);
