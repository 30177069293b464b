/* Git checks a path when it adds one to the index, and trusts those that it reads back. So an index
 * that a command wrote could make the user's git write outside the working tree, or into .git.
 *
 * Checking the entries is enough only if git will see the very same ones. Wherever the format has
 * two ways to find a name or an entry, this demands that both agree. */
#include "common/git_index.h"

#include <string.h>
#include <strings.h>

enum { HEADER_BYTES = 12, MODE_AT = 24, STAT_BYTES = 40, EXTENSION_HEADER = 8, SHA1_BYTES = 20 };
enum { EXTENDED = 0x4000, LONG_NAME = 0xfff };
enum { REGULAR = 010, SYMLINK = 012, GITLINK = 016 };

static uint32_t number_at(const char *data, size_t at, size_t width) {
    uint32_t value = 0;
    for (size_t i = 0; i < width; i++)
        value = value << 8 | (unsigned char)data[at + i];
    return value;
}

void open_index(struct git_index *index, const char *data, size_t size, size_t hash_size) {
    *index = (struct git_index){.data = data, .size = size, .hash_size = hash_size};
    index->malformed = size < HEADER_BYTES + hash_size || memcmp(data, "DIRC", 4);
    if (index->malformed)
        return;
    index->version = number_at(data, 4, 4);
    index->unread = number_at(data, 8, 4);
    index->end = HEADER_BYTES;
    index->malformed = index->version < 2 || index->version > 4;
}

/* In version 4, a name begins with how much to drop from the end of the one before. */
static bool read_shared_length(struct git_index *index, size_t *at, size_t limit) {
    size_t dropped = 0;
    for (bool more = true; more; dropped += more) {
        if (*at >= limit || dropped > INDEX_NAME_BYTES)
            return false;
        unsigned char byte = (unsigned char)index->data[(*at)++];
        dropped = dropped << 7 | (byte & 0x7f);
        more = byte & 0x80;
    }
    index->shared_length = index->name_length - dropped;
    return dropped <= index->name_length;
}

static bool read_entry(struct git_index *index) {
    size_t limit = index->size - index->hash_size;
    index->start = index->end;
    size_t at = index->start + STAT_BYTES + index->hash_size;
    if (at + 2 > limit)
        return false;
    uint32_t flags = number_at(index->data, at, 2);
    at += flags & EXTENDED ? 4 : 2;
    if (index->version == 4 && !read_shared_length(index, &at, limit))
        return false;
    const char *name_end = at < limit ? memchr(index->data + at, '\0', limit - at) : NULL;
    if (!name_end)
        return false;
    size_t own_length = (size_t)(name_end - index->data) - at;
    index->name_length = index->shared_length + own_length;
    if (index->name_length >= sizeof index->name)
        return false;
    memcpy(index->name + index->shared_length, index->data + at, own_length + 1);
    index->mode = number_at(index->data, index->start + MODE_AT, 4);
    index->end = at + own_length + 1;
    if (index->version != 4)
        index->end += (8 - (index->end - index->start) % 8) % 8;
    size_t stated = index->name_length < LONG_NAME ? index->name_length : LONG_NAME;
    return index->end <= limit && (flags & LONG_NAME) == stated;
}

static bool next_entry(struct git_index *index) {
    if (index->malformed || !index->unread)
        return false;
    index->unread--;
    index->malformed = !read_entry(index);
    return !index->malformed;
}

static uint32_t type_of(const struct git_index *index) { return index->mode >> 12 & 017; }

bool next_gitlink(struct git_index *index) {
    while (next_entry(index))
        if (type_of(index) == GITLINK)
            return true;
    return false;
}

bool next_entry_within(struct git_index *index, const char *paths) {
    while (next_entry(index))
        for (const char *path = paths; *path; path += strlen(path) + 1) {
            size_t length = strlen(path);
            if (!strncmp(index->name, path, length) && strchr("/", index->name[length]))
                return true;
        }
    return false;
}

/* Some file systems ignore case, drop dots and spaces from the end, or have short names. */
static bool is_forbidden_part(const char *part, size_t length) {
    if (length <= 2 && strspn(part, ".") == length)
        return true;
    if (*part == '.')
        return !strncasecmp(part, ".git", 4) && 4 + strspn(part + 4, ". ") == length;
    return length == 5 && !strncasecmp(part, "git~1", 5);
}

static bool is_sound_entry(const struct git_index *index) {
    for (const char *part = index->name;; part++) {
        size_t length = strcspn(part, "/");
        if (is_forbidden_part(part, length))
            return false;
        part += length;
        if (!*part)
            break;
    }
    return type_of(index) == REGULAR || type_of(index) == SYMLINK || type_of(index) == GITLINK;
}

/* The IEOT extension lists blocks of entries, for threads that each begin in the middle. */
static bool blocks_agree(const struct git_index *whole, size_t at, size_t end) {
    struct git_index index;
    open_index(&index, whole->data, whole->size, whole->hash_size);
    for (at += 4; at + 8 <= end; at += 8) {
        if (number_at(index.data, at, 4) != index.end)
            return false;
        for (uint32_t i = 0; i < number_at(index.data, at + 4, 4); i++)
            if (!next_entry(&index) || (i == 0 && index.shared_length))
                return false;
    }
    return at == end && !index.unread;
}

/* The EOIE extension says where the entries end. Git looks for it from the end of the file, so
 * it would also heed one that is hidden in other data. */
static bool end_agrees(const struct git_index *index, size_t its_hash_size) {
    size_t from_end = index->hash_size + its_hash_size + 4 + EXTENSION_HEADER;
    if (index->size < from_end || memcmp(index->data + index->size - from_end, "EOIE", 4))
        return true;
    return number_at(index->data, index->size - from_end + EXTENSION_HEADER, 4) == index->end;
}

static enum index_verdict check_extensions(const struct git_index *index) {
    size_t at = index->end, limit = index->size - index->hash_size;
    bool has_blocks = false;
    while (at + EXTENSION_HEADER <= limit) {
        const char *signature = index->data + at;
        size_t start = at + EXTENSION_HEADER;
        at = start + number_at(index->data, at + 4, 4);
        if (at > limit)
            return INDEX_MALFORMED;
        if (*signature < 'A' || *signature > 'Z') /* The others are only caches. */
            return INDEX_INCOMPLETE;
        if (!memcmp(signature, "IEOT", 4)) {
            if (has_blocks || !blocks_agree(index, start, at))
                return INDEX_MALFORMED;
            has_blocks = true;
        }
    }
    bool agrees = at == limit && end_agrees(index, SHA1_BYTES) && end_agrees(index, index->hash_size);
    return agrees ? INDEX_SOUND : INDEX_MALFORMED;
}

enum index_verdict check_index(const char *data, size_t size, size_t hash_size) {
    struct git_index index;
    open_index(&index, data, size, hash_size);
    bool sound = true;
    while (next_entry(&index))
        sound = sound && is_sound_entry(&index);
    if (index.malformed)
        return INDEX_MALFORMED;
    enum index_verdict verdict = check_extensions(&index);
    return verdict == INDEX_SOUND && !sound ? INDEX_BAD_ENTRY : verdict;
}
